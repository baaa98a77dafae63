//! `--function`: any other symbol, timed at its exit instructions.

use wildmatch::WildMatch;

use super::decode::{Call, Context, Decoder};
use super::{Groups, Library, Wanted};
use crate::probe::Spec;
use crate::target::binary::{Binary, demangle};
use crate::timeline::Body;

pub const LIBRARY: Library = Library { name: "function", find, decoder: |_| Box::new(Functions), ..Library::NONE };

/// It is on whenever a function is named, so `--probes` does not know it.
pub const SET: &str = "function";

fn find(binary: &Binary, wanted: &Wanted, groups: &mut Groups) {
    if wanted.functions.is_empty() {
        return;
    }
    let globs: Vec<_> = wanted.functions.iter().map(|glob| Glob::new(glob)).collect();
    let group = groups.of(&LIBRARY, SET);
    for function in binary.functions(|symbol| globs.iter().any(|glob| glob.matches(symbol))) {
        if is_entered_oddly(&function.name) {
            group.missing.push((function.name, "it is not entered or left as a function is".into()));
        } else {
            group.add(binary, &function, Spec::span("function").named(demangle(&function.name)));
        }
    }
}

/// The kernel and the loader jump to these with no frame of the usual kind.
fn is_entered_oddly(symbol: &str) -> bool {
    matches!(symbol, "_start" | "__restore_rt") || symbol.starts_with("_dl_runtime_")
}

struct Glob {
    pattern: WildMatch,
    /// A word of the pattern that a mangled name must have too. It spares demangling every symbol of a large library.
    word: String,
}

impl Glob {
    fn new(glob: &str) -> Self {
        // Mangling abbreviates the standard library's names, operators, and the types among the parameters.
        const ABBREVIATED: &str = "std basic_string string allocator basic_istream basic_ostream basic_iostream \
            char_traits operator anonymous namespace unsigned signed char short int long float double bool void const \
            volatile wchar_t new delete lambda clone thunk non-virtual decltype nullptr";
        let name = glob.split(['(', '<']).next().unwrap_or_default();
        let words = name.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        let word = words.filter(|word| !ABBREVIATED.contains(word)).max_by_key(|word| word.len());
        Self { pattern: WildMatch::new(glob), word: word.unwrap_or_default().into() }
    }

    fn matches(&self, symbol: &str) -> bool {
        let matches_demangled = || {
            let full = demangle(symbol);
            self.pattern.matches(&full) || self.pattern.matches(bare_name(&full))
        };
        symbol.contains(&self.word) && (self.pattern.matches(symbol) || symbol.starts_with("_Z") && matches_demangled())
    }
}

/// A demangled function without its parameters.
pub fn bare_name(demangled: &str) -> &str {
    let mut depth = 0;
    let opening = demangled.char_indices().rev().find(|&(_, letter)| {
        depth += i32::from(letter == ')') - i32::from(letter == '(');
        letter == '(' && depth == 0
    });
    opening.map_or(demangled, |(at, _)| &demangled[..at])
}

struct Functions;

impl Decoder for Functions {
    fn leave(&mut self, call: Call, context: &mut Context) {
        context.output.push(call.item(Body::Function));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symbol_matches_by_any_of_its_names() {
        let symbol = "_ZN4work5inner4stepEPFviEl";
        for glob in [symbol, "_ZN4work*", "work::inner::step", "work::*", "*::step(*, long)", "*step*", "*long*"] {
            assert!(Glob::new(glob).matches(symbol), "{glob}");
        }
        for glob in ["step", "work::inner", "work::inner::step()"] {
            assert!(!Glob::new(glob).matches(symbol), "{glob}");
        }
    }
}
