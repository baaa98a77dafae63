//! Checks each link from operator to device task. An error says which link is broken.

use crate::timeline::{Body, QueueSide, Timeline};

fn has(timeline: &Timeline, is_it: impl Fn(&Body) -> bool) -> bool {
    timeline.items().flatten().any(|item| is_it(&item.body))
}

fn has_linked_task(timeline: &Timeline, side: QueueSide) -> bool {
    has(timeline, |body| matches!(body, Body::Queue(task) if task.side == side && task.external_id.is_some()))
}

pub fn check_host(timeline: &Timeline) -> Result<(), String> {
    if !has(timeline, |body| matches!(body, Body::Operator { .. })) {
        return Err("no operator was recorded; is the job running steps?".into());
    }
    if !has(timeline, |body| matches!(body, Body::Queue(task) if task.side == QueueSide::Enqueue)) {
        return Err("operator → enqueue is broken: nothing was enqueued; is TASK_QUEUE_ENABLE 0?".into());
    }
    if !has_linked_task(timeline, QueueSide::Enqueue) {
        return Err("operator → enqueue is broken: no enqueue lies inside an operator".into());
    }
    if !has_linked_task(timeline, QueueSide::Dequeue) {
        return Err("enqueue → dequeue is broken: no dequeue has its enqueue".into());
    }
    Ok(())
}

pub fn check_device(timeline: &Timeline) -> Result<(), String> {
    if timeline.meta.processes.iter().any(|process| process.is_cut) {
        return Err("the msprof export is cut short; export it again, or give it longer with --wait".into());
    }
    if !has(timeline, |body| matches!(body, Body::Device(_))) {
        return Err("the msprof export has no device task".into());
    }
    if has(timeline, |body| matches!(body, Body::Device(task) if task.external_id.is_some())) {
        return Ok(());
    }
    let why = match timeline.meta.warnings.iter().find_map(|warning| warning.split_once("are not linked: ")) {
        Some((_, why)) => why,
        None => {
            "no task's launch lies in exactly one dequeue; the export must cover the capture, with HostToDevice flows"
        }
    };
    Err(format!("dequeue → launch → device task is broken: {why}"))
}
