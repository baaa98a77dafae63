//! The facts that take the calls of several ranks, worked out on the shards. The SQL is what 18.16 and today's engine share.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use super::client::{Answer, Client, ClientError, literal};
use super::roster::Roster;
use super::stored::Window;
use crate::analysis::facts::beats::Beats;
use crate::analysis::facts::meetings::{
    Delay, Disagreement, HEAT_COLUMNS, LATE_NANOS, Lateness, MAX_DELAYS, MAX_DISAGREEMENTS, Meetings,
};
use crate::analysis::facts::steps::Step;
use crate::analysis::facts::{Facts, Signature};
use crate::timeline::{CollectiveKind, Coverage, Interval, MemberId, Metadata, ProcessId, Topic};

/// Of all communicators together.
const MAX_FETCHED_DISAGREEMENTS: usize = 64;
/// Of one answer.
const MAX_CALLS_FOR_BEATS: usize = 1 << 19;
/// Of one communicator, the latest stretches of `Seq` that a query names.
const MAX_RANGES: usize = 32;
/// The columns that [`signature`] reads.
const SIGNATURE: &str = "kind, elements, dtype, op, root, after";

pub fn add(client: &Client, window: &Window, roster: &mut Roster, facts: &mut Facts) -> Result<(), ClientError> {
    facts.meetings = Meetings::new(&roster.meta);
    let coverage = Coverage::of_all(&roster.meta);
    if let Some(join) = Join::new(client, window, roster) {
        warn_of_older_ranges(roster);
        join.lateness(roster, &mut facts.meetings)?;
        join.delays(roster, &mut facts.meetings)?;
        facts.meetings.disagreements = join.disagreements(roster)?;
        forget_unsure_order(roster, &coverage, &mut facts.meetings.disagreements);
    }
    if let Some(process) = facts.needs_beats_of() {
        facts.beats = beats(client, window, roster, process, &coverage[process.0 as usize])?;
    }
    Ok(())
}

/// What an earlier agent says that a call came after may be from before a gap.
fn forget_unsure_order(roster: &Roster, coverage: &[Coverage], disagreements: &mut [Disagreement]) {
    let earlier = roster.states.iter().filter(|row| !row.state.breaks_order_at_gaps);
    let mut unsure: BTreeSet<_> = earlier.map(|row| roster.processes[&row.key]).collect();
    unsure.retain(|process| coverage[process.0 as usize].last_gap(Topic::Progress).is_some());
    for (member, signature) in disagreements.iter_mut().flat_map(|it| &mut it.members) {
        if unsure.contains(&roster.meta[*member].process) {
            signature.after = None;
        }
    }
}

fn list(values: impl IntoIterator<Item = impl Display>) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(",")
}

/// `of` mapped through the pairs, or else 0.
fn mapped(of: &str, pairs: &BTreeMap<u64, u64>) -> String {
    let from = list(pairs.keys());
    let to = list(pairs.values());
    format!("transform({of}, CAST([{from}] AS Array(UInt64)), CAST([{to}] AS Array(UInt64)), toUInt64(0))")
}

/// The inner `None` is for a kind of a later release.
fn signature(row: &mut Answer, meta: &mut Metadata) -> Option<Option<Signature>> {
    let kind = CollectiveKind::from_name(&row.text()?);
    let count = row.number_if_known()?;
    let dtype = row.text_if_known()?.map(|name| meta.texts.intern(&name));
    let op = row.text_if_known()?.map(|name| meta.texts.intern(&name));
    let root = row.number()?.try_into().ok();
    let after = row.text()?;
    let after = after.split_once(' ').and_then(|(kind, seq)| CollectiveKind::from_name(kind).zip(seq.parse().ok()));
    Some(kind.map(|kind| Signature { kind, count, dtype, op, root, after }))
}

struct Join<'a> {
    client: &'a Client,
    window: &'a Window,
    /// A condition for the calls whose numbers can be compared.
    numbered: String,
    /// An expression that is equal on the rows of one communicator. Queries call it `whole`.
    communicator: String,
    /// An expression for how many members of `whole` made calls.
    size: String,
}

impl<'a> Join<'a> {
    /// The library's id serves, but for twins, which get a number added to it. `None` if no two members made calls.
    fn new(client: &'a Client, window: &'a Window, roster: &Roster) -> Option<Self> {
        let meta = &roster.meta;
        let mut namesakes: BTreeMap<u64, Vec<_>> = BTreeMap::new();
        let mut offsets = BTreeMap::new();
        let mut callers: BTreeMap<u64, BTreeSet<MemberId>> = BTreeMap::new();
        for (&key, member) in roster.members.iter().filter(|(_, member)| meta[member.id].has_calls) {
            let name = meta[member.id].communicator.as_ref();
            let names = namesakes.entry(member.communicator).or_default();
            if !names.contains(&name) {
                names.push(name);
            }
            let offset = (names.iter().position(|known| *known == name)? as u64) << 40;
            if offset > 0 {
                offsets.insert(key, offset);
            }
            if name.is_some() {
                callers.entry(member.communicator ^ offset).or_default().insert(member.id);
            }
        }
        callers.retain(|_, members| members.len() > 1);
        if callers.is_empty() {
            return None;
        }
        let sizes = callers.into_iter().map(|(whole, members)| (whole, members.len() as u64)).collect();
        let communicator = if offsets.is_empty() {
            "communicator".into()
        } else {
            format!("bitXor(communicator, {})", mapped("member", &offsets))
        };
        Some(Self { client, window, numbered: numbered(window, roster), communicator, size: mapped("whole", &sizes) })
    }

    /// Each shard has all the rows of a collective, so it joins them with its own table.
    fn shard_table(&self) -> Result<String, ClientError> {
        let database = &self.client.database;
        let sql = format!("SELECT engine FROM system.tables WHERE database = {} AND name = 'calls'", literal(database));
        let is_distributed = self.client.select(&sql)?.rows(|row| row.text())? == ["Distributed"];
        Ok(format!("`{}{}`.calls", database.replace(['`', '\\'], ""), if is_distributed { "_shard" } else { "" }))
    }

    /// The tables and the condition that give each call with the `middle` and the `latest` time of its collective.
    fn calls_with_meetings(&self) -> Result<String, ClientError> {
        let Self { numbered, communicator, size, .. } = self;
        // Twins share a key on the left, so each row finds its own collective among theirs afterwards.
        Ok(format!(
            "calls FINAL ALL INNER JOIN ( \
                 SELECT communicator, series, seq, {communicator} AS whole, \
                        -quantileExact(0.5)(-time) AS middle, max(time) AS latest \
                 FROM {shard} FINAL WHERE {numbered} \
                 GROUP BY communicator, series, seq, whole HAVING count() = {size} \
             ) AS meetings USING (communicator, series, seq) \
             WHERE {window} AND {communicator} = whole",
            shard = self.shard_table()?,
            window = self.window,
        ))
    }

    fn lateness(&self, roster: &Roster, meetings: &mut Meetings) -> Result<(), ClientError> {
        let extent = roster.meta.extent.unwrap_or_default();
        let late = "greatest(time - middle, 0)";
        let sql = format!(
            "SELECT member, count(), countIf({late} >= {LATE_NANOS}), sumIf({late}, {late} >= {LATE_NANOS}), \
                    sum(latest - time), \
                    sumMapIf([toInt64(intDiv(time - {start}, {width}))], [toInt64({late})], {late} >= {LATE_NANOS}) \
             FROM {calls} GROUP BY member",
            start = extent.from.0,
            width = extent.nanos() / HEAT_COLUMNS as u64 + 1,
            calls = self.calls_with_meetings()?,
        );
        self.client.select(&sql)?.each(|row| {
            let member = roster.member(row.number()?);
            let lateness = Lateness {
                meetings: row.number()?,
                late: row.number()?,
                late_nanos: row.number()?,
                waited_nanos: row.number()?,
            };
            let columns = row.array(Answer::number)?;
            let sums = row.array(Answer::number)?;
            if let Some(member) = member {
                meetings.lateness[member.0 as usize].add(&lateness);
                for (column, nanos) in columns.into_iter().zip(sums) {
                    meetings.add_heat(roster.meta[member].process, column as usize, nanos);
                }
            }
            Some(())
        })
    }

    fn delays(&self, roster: &Roster, meetings: &mut Meetings) -> Result<(), ClientError> {
        let sql = format!(
            "SELECT member, middle, latest FROM {} AND time = latest AND latest - middle >= {LATE_NANOS} \
             ORDER BY latest - middle DESC LIMIT {MAX_DELAYS}",
            self.calls_with_meetings()?
        );
        self.client.select(&sql)?.each(|row| {
            let last = roster.member(row.number()?);
            let time = Interval::new(row.time()?, row.time()?);
            if let Some(last) = last {
                meetings.add_delay(Delay { last, time });
            }
            Some(())
        })
    }

    fn disagreements(&self, roster: &mut Roster) -> Result<Vec<Disagreement>, ClientError> {
        let Self { numbered, communicator, size, .. } = self;
        let differs =
            |column, is_known| format!("minIf({column}, {column} {is_known}) != maxIf({column}, {column} {is_known})");
        let numbers = ["elements", "root"].map(|column| differs(column, ">= 0"));
        let texts = ["kind", "dtype", "op", "after"].map(|column| differs(column, "!= ''"));
        let any_differs = [&numbers[..], &texts].concat().join(" OR ");
        let sql = format!(
            "SELECT {communicator} AS whole, seq, min(time) AS first, series FROM calls FINAL WHERE {numbered} \
             GROUP BY whole, series, seq HAVING count() = {size} AND ({any_differs}) \
             ORDER BY first LIMIT {MAX_DISAGREEMENTS} BY whole LIMIT {MAX_FETCHED_DISAGREEMENTS}"
        );
        let first_ones = self.client.select(&sql)?.rows(|row| row.numbers().zip(row.text()))?;
        if first_ones.len() == MAX_FETCHED_DISAGREEMENTS {
            roster
                .meta
                .warn(format!("only the first {MAX_FETCHED_DISAGREEMENTS} collectives that differ were fetched"));
        }
        let mut found = Vec::new();
        for ([whole, seq, _], series) in first_ones {
            let sql = format!(
                "SELECT member, {SIGNATURE} FROM calls FINAL \
                 WHERE {} AND series = {} AND seq = {seq} AND {communicator} = {whole} ORDER BY time",
                self.window,
                literal(&series)
            );
            let mut members = Vec::new();
            self.client.select(&sql)?.each(|row| {
                members.extend(roster.member(row.number()?).zip(signature(row, &mut roster.meta)?));
                Some(())
            })?;
            if members.len() > 1 {
                found.push(Disagreement { seq, members });
            }
        }
        Ok(found)
    }
}

fn warn_of_older_ranges(roster: &mut Roster) {
    if roster.members.values().any(|member| roster.drift.ranges(member.id).is_some_and(|all| all.len() > MAX_RANGES)) {
        roster.meta.warn(format!("only the last {MAX_RANGES} stretches of collectives between transfers are compared"));
    }
}

/// Leaves out the calls of members whose counts have drifted apart.
fn numbered(window: &Window, roster: &Roster) -> String {
    let mut by_ranges: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for (key, member) in &roster.members {
        let Some(ranges) = roster.drift.ranges(member.id) else { continue };
        let tests = ranges.iter().rev().take(MAX_RANGES);
        let tests =
            tests.map(|range| format!(" OR seq >= {} AND seq < {}", range.start, range.end.min(i64::MAX as u64)));
        by_ranges.entry(tests.collect()).or_default().push(key);
    }
    let mut condition = format!("{window} AND seq >= 0");
    for (tests, members) in by_ranges {
        condition += &format!(" AND (member NOT IN ({}){tests})", list(members));
    }
    condition
}

fn beats(
    client: &Client,
    window: &Window,
    roster: &mut Roster,
    process: ProcessId,
    coverage: &Coverage,
) -> Result<Vec<Step>, ClientError> {
    let keys = list(roster.processes.iter().filter(|(_, id)| **id == process).map(|(key, _)| key));
    let mut beats = Beats::new(coverage);
    let mut read_until = 0;
    loop {
        let sql = format!(
            "SELECT time, member, {SIGNATURE} FROM calls FINAL WHERE {window} AND process IN ({keys}) AND time > {read_until} \
             ORDER BY time LIMIT {MAX_CALLS_FOR_BEATS}"
        );
        let mut rows = 0;
        client.select(&sql)?.each(|row| {
            let time = row.time()?;
            let member = roster.member(row.number()?);
            if let Some(signature) = signature(row, &mut roster.meta)? {
                beats.see(member, Signature { after: None, ..signature }, time);
            }
            rows += 1;
            read_until = time.0;
            Some(())
        })?;
        if rows < MAX_CALLS_FOR_BEATS {
            return Ok(beats.rarest());
        }
    }
}
