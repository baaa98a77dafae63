//! The correlator against the rules, applied in the plainest way.

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::timeline::*;

/// A thread, a start and a length, on a small grid so that boundaries and overlaps are common.
type Span = (u32, i64, i64);

fn span() -> impl Strategy<Value = Span> {
    (0..2u32, 0..40i64, 0..6i64)
}

fn holds(&(thread, start, length): &Span, own: u32, time: i64) -> bool {
    thread == own && (start..=start + length).contains(&time)
}

fn plainly(
    operators: &[Span],
    enqueues: &[(Span, u64)],
    dequeues: &[(Span, u64)],
    (thread, time): (u32, i64),
) -> Option<u64> {
    let owner = |&(thread, start, _): &Span| {
        let open = (0..).zip(operators).filter(|(_, operator)| holds(operator, thread, start));
        open.max_by_key(|&(id, operator)| (operator.1, -operator.2, id)).map(|(id, _)| id)
    };
    let [(_, number)] = dequeues.iter().filter(|(span, _)| holds(span, thread, time)).collect::<Vec<_>>()[..] else {
        return None;
    };
    let owners: Vec<_> = enqueues.iter().filter(|it| it.1 == *number).map(|it| owner(&it.0)).collect();
    owners.first().filter(|first| owners.iter().all(|other| other == *first)).copied()?
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn each_task_gets_the_operator_that_the_rules_give(
        operators in vec((0..2u32, 0..40i64, 6..20i64), 0..6),
        enqueues in vec((span(), 0..8u64), 0..10),
        dequeues in vec((span(), 0..8u64), 0..10),
        launches in vec((0..2u32, 0..46i64), 1..12),
    ) {
        let (mut builder, mut tasks) = (Builder::default(), Tasks::default());
        let host = builder.meta.add_host(Host::default());
        let process = builder.meta.add_process(Process::new(host, 1, "job"));
        let tracks = [0, 1].map(|tid| builder.meta.track(process, TrackKind::Thread(tid)));
        let name = builder.meta.texts.intern("");
        let item = |&(thread, start, length): &Span, body| Item::new(tracks[thread as usize], UnixNanos(start), UnixNanos(start + length), name, body);
        for (id, span) in (0..).zip(&operators) {
            builder.push(&item(span, Body::Operator { external_id: Some(id), phase: None })).unwrap();
        }
        for (side, marks) in [(QueueSide::Enqueue, &enqueues), (QueueSide::Dequeue, &dequeues)] {
            for (span, number) in marks {
                builder.push(&item(span, Body::Queue(QueueTask { side, number: Some(*number), external_id: None }))).unwrap();
            }
        }
        for &(thread, time) in &launches {
            let (kernel, task) = (tasks.new_kernel(), DeviceTask { kind: DeviceTaskKind::Kernel, work: crate::timeline::Work::Other, stream: None, external_id: None, collective: None });
            let item = item(&(0, 100 + kernel as i64, 1), Body::Device(task));
            tasks.push(Task { kernel, launch: kernel, track: tracks[thread as usize], time: UnixNanos(time) }, &item).unwrap();
        }
        let timeline = link(builder.finish().unwrap(), tasks, &mut Diagnostics::default()).unwrap();
        let found = timeline.items().filter_map(|item| if let Body::Device(task) = item.unwrap().body { Some(task.external_id) } else { None });
        let expected = launches.iter().map(|&launch| plainly(&operators, &enqueues, &dequeues, launch));
        prop_assert_eq!(found.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
    }

    /// NTP slews the monotonic clock by up to 500 parts in a million, at a rate that changes from second to second.
    #[test]
    fn a_raw_time_is_converted_through_a_drift(rates in vec(-500..500i64, 1..20), moment in 0..1000u64) {
        const SECOND: u64 = 1_000_000_000;
        let monotonic = |raw: u64| {
            let slew = (0..).zip(&rates).map(|(second, rate)| raw.saturating_sub(second * SECOND).min(SECOND) as i64 * rate / 1_000_000);
            (raw + 77 * SECOND).saturating_add_signed(slew.sum())
        };
        let mut clock = HostClock::default();
        for raw in (0..=rates.len() as u64).map(|second| second * SECOND) {
            clock.add(ClockReading { monotonic: MonotonicNanos(monotonic(raw)), raw: RawNanos(raw), wall: UnixNanos(5) });
        }
        let raw = rates.len() as u64 * SECOND / 1000 * moment;
        let error = clock.unix_of_raw(RawNanos(raw)).unwrap().0 - clock.unix(MonotonicNanos(monotonic(raw))).0;
        prop_assert!(error.abs() <= 2, "{error} ns off");
        prop_assert_eq!(HostClock::default().unix_of_raw(RawNanos(raw)), None);
    }
}
