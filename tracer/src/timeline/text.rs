//! Interned names.

use std::ops::Index;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

/// A name in a [`Texts`] table. Numbers are dense from 0, so they can index a side table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Text(pub u32);

#[derive(Clone, Debug, Default)]
pub struct Texts {
    by_number: Vec<Arc<str>>,
    by_text: HashMap<Arc<str>, Text>,
}

impl Texts {
    pub fn shared(&self, text: Text) -> Arc<str> {
        self.by_number[text.0 as usize].clone()
    }

    /// In order of number.
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.by_number.iter().map(|text| &**text)
    }

    pub fn count(&self) -> usize {
        self.by_number.len()
    }

    pub fn intern(&mut self, text: &str) -> Text {
        if let Some(&known) = self.by_text.get(text) {
            return known;
        }
        let (number, text) = (Text(self.by_number.len() as u32), Arc::<str>::from(text));
        self.by_number.push(text.clone());
        self.by_text.insert(text, number);
        number
    }
}

impl Index<Text> for Texts {
    type Output = str;

    fn index(&self, text: Text) -> &str {
        &self.by_number[text.0 as usize]
    }
}
