//! Words for what lies below the hosts: devices, nodes and links.

use super::findings::{culprits, slowdown};
use super::json::{self, LinkRow};
use super::names::{capital, named, named_communicator, numbers};
use crate::analysis::Evidence;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::links::{self, Link};
use crate::analysis::rules::Cause;
use crate::analysis::rules::below::{Place, Start, Uncovered};
use crate::analysis::rules::straggler::below::{Drag, Measure};
use crate::text::units::show_nanos;
use crate::timeline::Metadata;

const MAX_LINKS: usize = 4;

/// `what` is the collective.
pub fn blockage(evidence: &Evidence, place: &Place, ranks: &Ranks, what: &str) -> String {
    let who = devices_of(evidence.meta, ranks);
    let has = if ranks.len() == 1 { "has" } else { "have" };
    match place {
        Place::Device(Start::Started) => {
            format!("{who} {has} stopped inside {what}, with all the data that it needs")
        }
        Place::Device(Start::NotStarted) => format!("{who} {has} not taken up {what}, which its host has enqueued"),
        Place::Device(Start::Unknown) => format!("{who} {has} left the data of {what} untouched"),
        Place::Node => {
            format!("one of {who} has stopped in or before {what}, and the hops between them cannot be seen")
        }
        Place::Links(links) => format!("data of {what} is sent and does not arrive, {}", show_links(evidence, links)),
    }
}

/// What is wrong with each culprit of a blockage.
pub fn fault(place: &Place) -> &'static str {
    match place {
        Place::Device(Start::Started) => "its device has stopped",
        Place::Device(Start::NotStarted) => "its device does not start, or is stuck in an earlier kernel",
        Place::Device(Start::Unknown) => "its device has stopped, there or in an earlier kernel",
        Place::Node => "one of this node's devices",
        Place::Links(_) => "its NIC",
    }
}

pub fn uncovered(uncovered: Uncovered) -> &'static str {
    match uncovered {
        Uncovered::Pattern => {
            "The connections do not show a stopped device under this algorithm, which is no ring or tree."
        }
        Uncovered::Protocol => "The connections do not show a stopped device under the protocols for small messages.",
    }
}

fn devices_of(meta: &Metadata, ranks: &Ranks) -> String {
    format!("the {} of {}", if ranks.len() == 1 { "device" } else { "devices" }, named(meta, ranks))
}

fn show_links(evidence: &Evidence, links: &[Link]) -> String {
    let meta = evidence.meta;
    let end = |rank: Rank, nic: Option<&str>| {
        let host = &meta[meta[rank.process].host].name;
        format!("{} ({host}{})", named(meta, &[rank]), nic.map(|nic| format!(", {nic}")).unwrap_or_default())
    };
    let show = |link: &Link| {
        format!("from {} to {}", end(link.from, link.nic.as_deref()), end(link.to, link.peer_nic.as_deref()))
    };
    let mut text = links.iter().take(MAX_LINKS).map(show).collect::<Vec<_>>().join(", ");
    if links.len() > MAX_LINKS {
        text += &format!(" and on {} more links", links.len() - MAX_LINKS);
    }
    if let Some((rank, nic)) = links::common_end(evidence, links).first() {
        text += &format!(", which all use {nic} of {}", meta[meta[rank.process].host].name);
    }
    text
}

pub fn link(link: &Link) -> json::Link {
    let name = |nic: &Option<_>| Option::as_deref(nic).map(String::from);
    json::Link { from: link.from.number, to: link.to.number, nic: name(&link.nic), peer_nic: name(&link.peer_nic) }
}

pub fn drag(evidence: &Evidence, drag: &Drag, finding: json::Finding) -> json::Finding {
    let meta = evidence.meta;
    let communicator = meta[drag.member].communicator.clone();
    let on = communicator.as_ref().map(|name| format!(" on {}", named_communicator(meta, name))).unwrap_or_default();
    let (what, fault, links) = match &drag.evidence {
        &Measure::Holds { nanos, sampled_nanos } => {
            let which = if drag.culprits.len() == 1 { "" } else { "one of " };
            let (host, fault) = match drag.cause {
                Cause::Unknown => ("", "its device comes late, perhaps because its host does"),
                Cause::Node => (" while the hosts were on time", "one of this node's devices"),
                _ => (" while its host was on time", "its device comes late"),
            };
            let [held, sampled] = [nanos, sampled_nanos].map(|nanos| show_nanos(nanos as f64));
            let who = devices_of(meta, &drag.culprits);
            (
                format!(
                    "{which}{who} kept coming late{on}{host}: data waited for it for {held} of the {sampled} that were sampled"
                ),
                fault,
                &[][..],
            )
        }
        Measure::Links { links, transit_nanos, usual_nanos } => {
            let [slow, usual] = [transit_nanos, usual_nanos].map(|&nanos| show_nanos(nanos as f64));
            let text =
                format!("data{on} takes {slow} {}, against {usual} on the median link", show_links(evidence, links));
            (text, "its NIC", &links[..])
        }
    };
    let mut summary =
        format!("{}. That cost the job up to {:.0}% of its time.", capital(what), drag.cost.share * 100.0);
    if let Some(it) = &drag.slowdown {
        summary += &format!(" {}", slowdown(it));
    }
    json::Finding {
        summary,
        culprits: culprits(meta, &drag.culprits, |_| Some(fault.into())),
        links: links.iter().map(link).collect(),
        waiting_ranks: numbers(&drag.waiting),
        communicator,
        cost: Some(json::Cost { share: drag.cost.share, ms_a_step: None, is_upper_bound: true }),
        ..finding
    }
}

pub fn rows(evidence: &Evidence) -> Vec<LinkRow> {
    let mut rows = Vec::new();
    for (&name, members) in &evidence.job.communicators {
        rows.extend(evidence.measured_links(members).into_iter().map(|measured| LinkRow {
            link: link(&measured.link),
            communicator: name.into(),
            operations: measured.legs,
            transit_ms: measured.transit_nanos as f64 / 1e6,
            error_ms: measured.error_nanos as f64 / 1e6,
            steps_in_flight: measured.steps_in_flight,
        }));
    }
    rows
}
