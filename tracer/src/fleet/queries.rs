//! The facts that come from a job's calls, worked out on the shards. The SQL is what 18.16 and today's engine share.

use std::collections::BTreeMap;

use super::client::{Answer, Client, ClientError, literal};
use super::roster::Roster;
use crate::analysis::facts::{Disagreement, Facts, HEAT_COLUMNS, LATE_NANOS, Lateness, MAX_TRANSFERS, Signature, Step};
use crate::analysis::meetings::MAX_DISAGREEMENTS;
use crate::analysis::slowdown::rarest;
use crate::analysis::tally::{MAX_BEATS, MAX_RHYTHMS};
use crate::timeline::{CollectiveKind, MemberId, Metadata, Text, UnixNanos};

/// Of all ranks together.
const MAX_STEPS: usize = 200_000;

type Done = Result<(), ClientError>;

struct Queries<'a> {
    client: &'a Client,
    roster: Roster,
    /// Chooses the job and the window, in any table.
    filter: String,
}

/// How the rows of a job's communicators are told apart.
struct Naming {
    /// An expression that is equal on the rows of one communicator.
    key: String,
    /// By the value of that, the members that made calls.
    sizes: BTreeMap<u64, u64>,
}

pub fn facts(client: &Client, roster: Roster) -> Result<(Metadata, Facts), ClientError> {
    // The minute is in each table's key, so that a query reads its window alone.
    let from = roster.from.0;
    let filter =
        format!("job = {} AND minute >= toDateTime({}) AND time >= {from}", roster.job, from / 60_000_000_000 * 60);
    let mut queries = Queries { client, roster, filter };
    queries.intervals()?;
    queries.totals()?;
    let naming = queries.naming();
    if !naming.sizes.is_empty() {
        queries.lateness(&naming)?;
        queries.disagreements(&naming)?;
    }
    queries.transfers()?;
    queries.steps()?;
    queries.beats()?;
    Ok((queries.roster.meta, queries.roster.facts))
}

fn known(value: u64) -> Option<u64> {
    (value as i64 >= 0).then_some(value)
}

fn time(value: u64) -> UnixNanos {
    UnixNanos(value as i64)
}

/// `of` mapped through the pairs, or else 0.
fn mapped(of: &str, pairs: &BTreeMap<u64, u64>) -> String {
    let list = |values: Vec<&u64>| values.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    format!(
        "transform({of}, CAST([{}] AS Array(UInt64)), CAST([{}] AS Array(UInt64)), toUInt64(0))",
        list(pairs.keys().collect()),
        list(pairs.values().collect())
    )
}

fn name(meta: &mut Metadata, row: &mut Answer) -> Option<Option<Text>> {
    row.text().map(|text| (!text.is_empty()).then(|| meta.texts.intern(&text)))
}

impl Queries<'_> {
    fn intervals(&mut self) -> Done {
        let sql = format!(
            "SELECT process, min(first), max(longest_pause), sum(blocked), if(max(run_queue) < 0, toInt64(-1), sumIf(run_queue, run_queue >= 0)) \
             FROM intervals FINAL WHERE {} GROUP BY process",
            self.filter
        );
        self.client.select(&sql)?.each(|row| {
            let [process, first, longest_pause, blocked, run_queue] = row.numbers()?;
            if let Some(process) = self.roster.processes.get(&process) {
                let it = &mut self.roster.facts.activity[process.0 as usize];
                (it.first, it.longest_pause, it.blocked, it.run_queue) =
                    (Some(time(first)), longest_pause, blocked, known(run_queue));
            }
            Some(())
        })
    }

    fn totals(&mut self) -> Done {
        let sql = format!(
            "SELECT kind, process, member, count(), sum(bytes), sum(duration), countIf(seq >= 0), countIf(peer < 0) \
             FROM calls FINAL WHERE {} GROUP BY kind, process, member",
            self.filter
        );
        let (Roster { meta, facts, processes, members, adrift, .. }, mut unnumbered) =
            (&mut self.roster, BTreeMap::new());
        self.client.select(&sql)?.each(|row| {
            let (kind, [process, member, calls, bytes, duration, numbered, meetings]) = (row.text()?, row.numbers()?);
            if let Some((kind, process)) = CollectiveKind::from_name(&kind).zip(processes.get(&process)) {
                let totals = facts.totals.entry(kind).or_default();
                (totals.calls, totals.bytes) = (totals.calls + calls, totals.bytes.saturating_add(bytes));
                totals.host_nanos = totals.host_nanos.saturating_add(duration);
                facts.activity[process.0 as usize].collectives += calls;
            }
            if let Some(&(id, _)) = members.get(&member) {
                meta[id].has_calls = true;
                if let Some(name) = meta[id].communicator.clone().filter(|_| meetings > 0 && meta[id].size > Some(1)) {
                    *unnumbered.entry(name).or_insert(true) &= numbered == 0 || adrift.contains(&id);
                }
            }
            Some(())
        })?;
        facts
            .unaligned
            .extend(unnumbered.into_iter().filter_map(|(name, is_unnumbered)| is_unnumbered.then_some(name)));
        Ok(())
    }

    /// The library's id serves, but for twins and for members that are adrift, which get a number added to it.
    fn naming(&self) -> Naming {
        let Roster { meta, members, adrift, .. } = &self.roster;
        let (mut namesakes, mut offsets, mut sizes) =
            (BTreeMap::<u64, Vec<_>>::new(), BTreeMap::new(), BTreeMap::new());
        for (&key, &(id, communicator)) in members.iter().filter(|(_, (id, _))| meta[*id].has_calls) {
            let (names, name) = (
                namesakes.entry(communicator).or_default(),
                meta[id].communicator.as_ref().filter(|_| !adrift.contains(&id)),
            );
            let index = names.iter().position(|known| *known == name).unwrap_or_else(|| {
                names.push(name);
                names.len() - 1
            });
            let offset = (index as u64) << 40;
            offsets.extend((offset > 0).then_some((key, offset)));
            *sizes.entry(communicator ^ offset).or_default() += u64::from(name.is_some());
        }
        sizes.retain(|_, size| *size > 1);
        let key = if offsets.is_empty() {
            "communicator".into()
        } else {
            format!("bitXor(communicator, {})", mapped("member", &offsets))
        };
        Naming { key, sizes }
    }

    /// Each shard has all the rows of a collective, so it joins them with its own table.
    fn shard_table(&self) -> Result<String, ClientError> {
        let (database, mut engine) = (&self.client.database, String::new());
        let sql = format!("SELECT engine FROM system.tables WHERE database = {} AND name = 'calls'", literal(database));
        self.client.select(&sql)?.each(|row| row.text().map(|text| engine = text))?;
        Ok(format!(
            "`{}{}`.calls",
            database.replace(['`', '\\'], ""),
            if engine == "Distributed" { "_shard" } else { "" }
        ))
    }

    fn lateness(&mut self, Naming { key, sizes }: &Naming) -> Done {
        let (from, to) = self.roster.meta.extent.unwrap_or_default();
        let (filter, late, width) =
            (&self.filter, "greatest(time - middle, 0)", to.since(from) / HEAT_COLUMNS as u64 + 1);
        // Twins share a key on the left, so each row finds its own collective among theirs afterwards.
        let sql = format!(
            "SELECT member, count(), countIf({late} >= {LATE_NANOS}), sumIf({late}, {late} >= {LATE_NANOS}), \
                    argMin({late}, time), argMax({late}, time), sum(latest - time), \
                    sumMapIf([toInt64(intDiv(time - {start}, {width}))], [toInt64({late})], {late} >= {LATE_NANOS}) \
             FROM calls FINAL ALL INNER JOIN ( \
                 SELECT communicator, series, seq, {key} AS whole, -quantileExact(0.5)(-time) AS middle, max(time) AS latest \
                 FROM {shard} FINAL WHERE {filter} AND seq >= 0 \
                 GROUP BY communicator, series, seq, whole HAVING count() = {size} \
             ) AS meetings USING (communicator, series, seq) \
             WHERE {filter} AND {key} = whole GROUP BY member",
            start = from.0,
            shard = self.shard_table()?,
            size = mapped("whole", sizes),
        );
        let Roster { meta, facts, members, .. } = &mut self.roster;
        self.client.select(&sql)?.each(|row| {
            let [member, meetings, late, late_nanos, first, last, waited_nanos] = row.numbers()?;
            let (columns, sums) = (row.array(Answer::number)?, row.array(Answer::number)?);
            if let Some(&(id, _)) = members.get(&member) {
                facts.lateness[id.0 as usize] =
                    Lateness { meetings, late, late_nanos, ends: (first, last), waited_nanos };
                for (column, nanos) in columns.into_iter().zip(sums) {
                    let heat = facts.heat.entry(meta[id].process).or_insert_with(|| vec![0; HEAT_COLUMNS]);
                    heat[(column as usize).min(HEAT_COLUMNS - 1)] += nanos;
                }
            }
            Some(())
        })
    }

    fn disagreements(&mut self, Naming { key, sizes }: &Naming) -> Done {
        const MAX_FETCHED: usize = 64;
        let numbers = ["elements", "root"].map(|it| format!("minIf({it}, {it} >= 0) != maxIf({it}, {it} >= 0)"));
        let texts =
            ["kind", "dtype", "op", "after"].map(|it| format!("minIf({it}, {it} != '') != maxIf({it}, {it} != '')"));
        let (filter, differ, mut found) = (&self.filter, [&numbers[..], &texts].concat().join(" OR "), Vec::new());
        let sql = format!(
            "SELECT {key} AS whole, seq, min(time) AS first, series FROM calls FINAL WHERE {filter} AND seq >= 0 \
             GROUP BY whole, series, seq HAVING count() = {} AND ({differ}) ORDER BY first LIMIT {MAX_DISAGREEMENTS} BY whole LIMIT {MAX_FETCHED}",
            mapped("whole", sizes)
        );
        self.client.select(&sql)?.each(|row| {
            row.numbers().zip(row.text()).map(|([whole, seq, _], series)| found.push((whole, seq, series)))
        })?;
        let Roster { meta, facts, members, .. } = &mut self.roster;
        for (whole, seq, series) in found {
            let (series, mut all) = (literal(&series), Vec::<(MemberId, Signature)>::new());
            let sql = format!(
                "SELECT member, elements, root, time, kind, dtype, op, after FROM calls FINAL \
                 WHERE {filter} AND series = {series} AND seq = {seq} AND {key} = {whole} ORDER BY time"
            );
            self.client.select(&sql)?.each(|row| {
                let ([member, count, root, _], kind, dtype, op, after) =
                    (row.numbers()?, row.text()?, name(meta, row)?, name(meta, row)?, row.text()?);
                let after =
                    after.split_once(' ').and_then(|(kind, seq)| CollectiveKind::from_name(kind).zip(seq.parse().ok()));
                let signature =
                    |kind| Signature { kind, count: known(count), dtype, op, root: root.try_into().ok(), after };
                all.extend(members.get(&member).map(|it| it.0).zip(CollectiveKind::from_name(&kind).map(signature)));
                Some(())
            })?;
            facts.disagreements.extend((all.len() > 1).then_some(Disagreement { seq, members: all }));
        }
        Ok(())
    }

    fn transfers(&mut self) -> Done {
        let sql = format!(
            "SELECT member, peer, count(), kind, arraySlice(arraySort(groupArray((time, elements, dtype))), 1, {MAX_TRANSFERS}) \
             FROM calls FINAL WHERE {} AND series = 'transfer' GROUP BY member, peer, kind",
            self.filter
        );
        let Roster { meta, facts, members, .. } = &mut self.roster;
        self.client.select(&sql)?.each(|row| {
            let ([member, peer, count], kind) = (row.numbers()?, row.text()?);
            let first = row.array(|row| Some((known(row.numbers::<2>()?[1]), name(meta, row)?)))?;
            let own =
                members.get(&member).and_then(|&(id, _)| Some((id, meta[id].communicator.clone()?, meta[id].rank?)));
            if let Some((id, communicator, rank)) = own {
                let side = match &*kind {
                    "send" => &mut facts.channels.entry((communicator, rank, peer as u32)).or_default().sends,
                    _ => &mut facts.channels.entry((communicator, peer as u32, rank)).or_default().receives,
                };
                (side.member, side.count, side.first) = (Some(id), count, first);
            }
            Some(())
        })
    }

    /// The key of the first process to make a call.
    fn leader(&self) -> Option<u64> {
        let Roster { facts, processes, .. } = &self.roster;
        let active = processes.iter().filter(|(_, id)| facts.of(**id).collectives > 0);
        active.min_by_key(|(_, id)| (facts.of(**id).first, **id)).map(|(key, _)| *key)
    }

    /// All the steps of one rank, and the latest of the others.
    fn steps(&mut self) -> Done {
        let (leader, each) = (self.leader().unwrap_or(0), (MAX_STEPS / self.roster.processes.len().max(1)).max(8));
        for (test, most) in [("=", MAX_STEPS), ("!=", each)] {
            let sql = format!(
                "SELECT process, time, duration, data_wait, forward, backward, optimizer, synchronization, run_queue, throttled \
                 FROM steps FINAL WHERE {} AND process {test} {leader} ORDER BY time DESC LIMIT {most} BY process",
                self.filter
            );
            self.client.select(&sql)?.each(|row| {
                let [
                    process,
                    end,
                    length,
                    data_wait,
                    forward,
                    backward,
                    optimizer,
                    synchronization,
                    run_queue,
                    throttled,
                ] = row.numbers()?;
                let (end, run_queue, throttled) = (time(end), known(run_queue), known(throttled));
                if let Some(&process) = self.roster.processes.get(&process) {
                    let step = Step {
                        end,
                        length,
                        data_wait,
                        forward,
                        backward,
                        optimizer,
                        synchronization,
                        run_queue,
                        throttled,
                    };
                    self.roster.facts.steps.entry(process).or_default().push(step);
                }
                Some(())
            })?;
        }
        self.roster.facts.steps.values_mut().for_each(|steps| steps.sort_by_key(|step| step.end));
        Ok(())
    }

    fn beats(&mut self) -> Done {
        let (Some(leader), mut rhythms) = (self.leader().filter(|_| self.roster.facts.steps.is_empty()), Vec::new())
        else {
            return Ok(());
        };
        let sql = format!(
            "SELECT min(time) AS first, arraySlice(arraySort(groupArray(time)), 1, {MAX_BEATS}) FROM calls FINAL WHERE {} AND process = {leader} \
             GROUP BY member, kind, elements, dtype, op, root ORDER BY first LIMIT {MAX_RHYTHMS}",
            self.filter
        );
        self.client
            .select(&sql)?
            .each(|row| row.number().and(row.array(|row| row.number().map(time))).map(|beats| rhythms.push(beats)))?;
        self.roster.facts.beats = rarest(rhythms.into_iter());
        Ok(())
    }
}
