//! Slurm's spelling of a list of hosts: `n[01-16,20],login`.

/// More than any job has, and a bound on what a slip of the finger can start.
const MAX_HOSTS: usize = 1 << 14;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostlistError {
    #[error("it names no host")]
    Empty,
    #[error("its brackets do not match; write it as n[01-16,20]")]
    Brackets,
    #[error("`{0}` is not a number or a rising range; write it as n[01-16,20]")]
    Range(String),
    #[error("it names more than {MAX_HOSTS} hosts")]
    TooMany,
}

/// Each host once, in the order given. Spaces and line breaks separate them as commas do.
pub fn expand(list: &str) -> Result<Vec<String>, HostlistError> {
    let mut is_in_brackets = false;
    let is_separator = |letter: char| {
        is_in_brackets = letter == '[' || is_in_brackets && letter != ']';
        !is_in_brackets && (letter == ',' || letter.is_whitespace())
    };
    let mut hosts = Vec::new();
    for pattern in list.split(is_separator).filter(|pattern| !pattern.is_empty()) {
        hosts.extend(expand_pattern(pattern)?);
        if hosts.len() > MAX_HOSTS {
            return Err(HostlistError::TooMany);
        }
    }
    let mut seen = foldhash::HashSet::default();
    hosts.retain(|host| seen.insert(host.clone()));
    if hosts.is_empty() { Err(HostlistError::Empty) } else { Ok(hosts) }
}

fn expand_pattern(mut pattern: &str) -> Result<Vec<String>, HostlistError> {
    let mut names = vec![String::new()];
    while let Some((text, rest)) = pattern.split_once('[') {
        let (ranges, rest) = rest.split_once(']').filter(|_| !text.contains(']')).ok_or(HostlistError::Brackets)?;
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            numbers.extend(expand_range(range.trim())?);
            if names.len() * numbers.len() > MAX_HOSTS {
                return Err(HostlistError::TooMany);
            }
        }
        names =
            names.iter().flat_map(|name| numbers.iter().map(move |number| format!("{name}{text}{number}"))).collect();
        pattern = rest;
    }
    if pattern.contains(']') {
        return Err(HostlistError::Brackets);
    }
    Ok(names.into_iter().map(|name| name + pattern).collect())
}

/// Every number is at least as wide as the first.
fn expand_range(range: &str) -> Result<Vec<String>, HostlistError> {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let width = first.len();
    let bounds = first.parse::<u64>().ok().zip(last.parse::<u64>().ok());
    let (first, last) =
        bounds.filter(|(first, last)| first <= last).ok_or_else(|| HostlistError::Range(range.into()))?;
    Ok((first..=last).take(MAX_HOSTS + 1).map(|number| format!("{number:0width$}")).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_list_is_read_as_scontrol_shows_it() {
        for (list, hosts) in [
            ("n[08-10]", "n08 n09 n10"),
            ("n[9-10,007],login", "n9 n10 n007 login"),
            ("r[1-2]n[1-2]-ib", "r1n1-ib r1n2-ib r2n1-ib r2n2-ib"),
            ("me@10.0.0.[1-2] gpu_a\r\nme@10.0.0.1,\n", "me@10.0.0.1 me@10.0.0.2 gpu_a"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), hosts);
        }
    }

    #[test]
    fn a_slip_is_named() {
        assert_eq!(expand(" ,"), Err(HostlistError::Empty));
        assert_eq!(expand("n[1-4"), Err(HostlistError::Brackets));
        assert_eq!(expand("n1-4]"), Err(HostlistError::Brackets));
        assert_eq!(expand("n[4-1]"), Err(HostlistError::Range("4-1".into())));
        assert_eq!(expand("n[0-99999999999999]"), Err(HostlistError::TooMany));
    }

    proptest! {
        #![proptest_config(crate::seeded(1024))]

        #[test]
        fn any_text_gives_an_error_or_plain_names(list in r"[né0-9\[\], -]{0,14}") {
            for host in expand(&list).unwrap_or_default() {
                prop_assert!(!host.is_empty() && !host.contains(['[', ']', ',', ' ']), "{host:?}");
            }
        }
    }
}
