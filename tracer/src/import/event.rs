//! One event of a Chrome trace. Tools write any value as a number or as text, and times too fine for a float.

use std::borrow::Cow;
use std::path::Path;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::text::json::Fields;

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Event<'a> {
    #[serde(borrow)]
    pub ph: Scalar<'a>,
    pub name: Scalar<'a>,
    pub cat: Scalar<'a>,
    pub pid: Scalar<'a>,
    pub tid: Scalar<'a>,
    pub ts: Scalar<'a>,
    pub dur: Scalar<'a>,
    pub id: Scalar<'a>,
    args: Scalar<'a>,
}

impl<'a> Event<'a> {
    pub fn phase(&self) -> u8 {
        self.ph.text().bytes().next().unwrap_or(0)
    }

    /// A warning, if it is a span whose start or length is not a number.
    pub fn flaw(&self, path: &Path) -> Option<String> {
        (self.phase() == b'X' && self.ts.nanos().and(self.dur.nanos()).is_none()).then(|| {
            format!("{} has spans whose ts or dur is not a number; their time counts for nothing", path.display())
        })
    }

    /// The digits of a kernel's `grid`. A search costs far less than parsing all its arguments.
    pub fn grid(&self) -> Option<Vec<u8>> {
        let (_, rest) = self.args.0?.get().split_once("\"grid\"")?;
        let (grid, _) = rest.split_once(']')?;
        Some(grid.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect())
    }

    pub fn args(&self) -> Fields<'a> {
        Fields::parse_text(self.args_text())
    }

    /// Empty if it has none.
    pub fn args_text(&self) -> &'a str {
        self.args.0.map_or("", RawValue::get)
    }
}

#[derive(Clone, Copy, Deserialize, Default)]
#[serde(transparent)]
pub struct Scalar<'a>(#[serde(borrow)] pub Option<&'a RawValue>);

impl<'a> Fields<'a> {
    pub(super) fn scalar(&self, key: &str) -> Scalar<'a> {
        Scalar(self.get(key))
    }
}

impl<'a> Scalar<'a> {
    /// Empty if it is absent.
    #[inline]
    pub fn text(self) -> Cow<'a, str> {
        let raw = self.0.map_or("", RawValue::get);
        match raw.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(inner) if inner.contains('\\') => serde_json::from_str::<String>(raw).map_or(inner.into(), Cow::Owned),
            inner => inner.unwrap_or(raw).into(),
        }
    }

    #[inline]
    pub fn int<T: std::str::FromStr>(self) -> Option<T> {
        self.label().parse().ok()
    }

    /// As [`Self::text`], with `7.0` as `7`, which is how a tool that has passed a trace through floats writes a pid.
    #[inline]
    pub fn label(self) -> Cow<'a, str> {
        match self.text() {
            Cow::Borrowed(text) => text.trim_end_matches('0').strip_suffix('.').unwrap_or(text).into(),
            escaped => escaped,
        }
    }

    /// Microseconds as nanoseconds, exactly, and rounded past three decimals.
    #[inline]
    pub fn nanos(self) -> Option<i64> {
        let text = self.text();
        if let Some((whole, [b'.', fraction @ ..])) = text.as_bytes().split_last_chunk::<4>()
            && whole.len() <= 15
            && whole.iter().chain(fraction).all(u8::is_ascii_digit)
        {
            // Kineto's own spelling.
            return Some(whole.iter().chain(fraction).fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0')));
        }
        let (mantissa, exponent) =
            text.split_once(['e', 'E']).map_or((&*text, Some(0)), |(mantissa, it)| (mantissa, it.parse::<i8>().ok()));
        let (sign, digits) = mantissa.strip_prefix('-').map_or((1, mantissa), |digits| (-1, digits));
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        let kept = whole.len() as isize + 3 + isize::from(exponent.filter(|_| !digits.is_empty())?);
        let mut digits = whole
            .bytes()
            .chain(fraction.bytes())
            .chain(std::iter::repeat(b'0'))
            .map(|digit| (digit as char).to_digit(10));
        let nanos = digits
            .by_ref()
            .take(kept.max(0) as usize)
            .try_fold(0i64, |sum, digit| sum.checked_mul(10)?.checked_add(digit?.into()))?;
        Some(sign * nanos.checked_add((kept >= 0 && digits.next()?? >= 5).into())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_number_may_be_text_or_have_a_point() {
        let int = |text| serde_json::from_str::<Scalar>(text).unwrap().int::<i64>();
        assert_eq!(["700", "\"700\"", "700.0", "\"700.00\""].map(int), [Some(700); 4]);
        assert_eq!(["700.5", "700.50", "null", "\".0\""].map(int), [None; 4]);
    }

    #[test]
    fn times_are_exact_in_every_spelling() {
        let nanos = |text| serde_json::from_str::<Scalar>(text).unwrap().nanos();
        for text in
            ["\"1736405443876953.511\"", "1736405443876953.511", "1.736405443876953511e15", "1736405443876953.5106"]
        {
            assert_eq!(nanos(text), Some(1_736_405_443_876_953_511), "{text}");
        }
        assert_eq!(
            [nanos("7"), nanos("-0.5"), nanos("2e-05"), nanos("996.9599375"), nanos("12.345"), nanos("-1.250")],
            [7000, -500, 0, 996_960, 12_345, -1250].map(Some)
        );
        assert_eq!([nanos("null"), nanos("\"soon\""), nanos("1e30"), nanos("\"\"")], [None; 4]);
    }
}
