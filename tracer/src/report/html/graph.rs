//! Who waits for whom in a hang. Ranks that are alike, and equally far from the culprits, share a box.

use std::collections::{BTreeMap, BTreeSet};

use super::axis::{Rectangle, WIDTH};
use crate::analysis::Evidence;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::situation::Posture;
use crate::analysis::waiting::{Edge, WaitGraph};
use crate::report::json::{Finding, StackGroup};
use crate::report::names::named;
use crate::timeline::Metadata;

const MAX_COLUMNS: usize = 3;
const MAX_IN_COLUMN: usize = 5;
const BOX_HEIGHT: f64 = 66.0;
const BOX_PITCH: f64 = 86.0;
/// Between two columns, and to the left of the first, for the arrows and their labels.
const GAP: f64 = 150.0;
const CHARACTER_WIDTH: f64 = 6.6;

#[derive(Debug)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub arrows: Vec<Arrow>,
    pub height: f64,
}

#[derive(Debug)]
pub struct Node {
    pub place: Rectangle,
    pub who: String,
    /// Where its ranks stand, in two lines at most, and then in full.
    pub lines: Vec<String>,
    pub title: String,
    pub is_culprit: bool,
}

#[derive(Debug)]
pub struct Arrow {
    pub path: String,
    pub label: String,
    pub x: f64,
    pub y: f64,
}

#[derive(Default)]
struct Members<'a> {
    ranks: Vec<Rank>,
    places: BTreeSet<&'a str>,
}

impl Graph {
    pub fn of(evidence: &Evidence, culprits: &Ranks, findings: &[Finding], stacks: &[StackGroup]) -> Option<Self> {
        let waits = WaitGraph::of(evidence);
        let waiting = &waits.with(Posture::waits) - culprits;
        let mut edges = waits.edges();
        edges.retain(|edge| !edge.waiting.is_empty() && !edge.awaited.is_empty());
        // With no counts, the ranks that are in a library wait for those that are not.
        if edges.is_empty() {
            edges.push(Edge { waiting: waiting.clone(), awaited: culprits.clone(), kind: None, seq: None });
        }
        let place_of = places(evidence.meta, findings, stacks);
        let columns = columns(&(&waiting | culprits), culprits, &edges, place_of);
        let rows = columns.iter().map(Vec::len).max()?;
        let mut graph = Self { nodes: Vec::new(), arrows: Vec::new(), height: rows as f64 * BOX_PITCH };
        let pitch = WIDTH / columns.len().max(2) as f64;
        let mut node_of = BTreeMap::new();
        for (column, all) in columns.iter().rev().enumerate() {
            for (row, members) in all.iter().enumerate() {
                let y = (row as f64 + (rows - all.len()) as f64 / 2.0) * BOX_PITCH + 10.0;
                let place =
                    Rectangle { x: column as f64 * pitch + GAP - 2.0, y, width: pitch - GAP, height: BOX_HEIGHT };
                node_of.extend(members.ranks.iter().map(|&rank| (rank, graph.nodes.len())));
                graph.nodes.push(node(evidence, members, culprits, place));
            }
        }
        graph.add_arrows(&edges, &node_of);
        Some(graph)
    }

    fn add_arrows(&mut self, edges: &[Edge], node_of: &BTreeMap<Rank, usize>) {
        let nodes = |ranks: &Ranks| ranks.iter().filter_map(|rank| node_of.get(rank).copied()).collect::<BTreeSet<_>>();
        let mut drawn = BTreeSet::new();
        for edge in edges {
            let awaited = nodes(&edge.awaited);
            for from in nodes(&edge.waiting) {
                for &to in &awaited {
                    if drawn.insert((from, to)) {
                        self.arrows.push(arrow(&self.nodes[from].place, &self.nodes[to].place, label(edge)));
                    }
                }
            }
        }
    }
}

/// By rank. A finding may follow its culprit into a worker.
fn places<'a>(meta: &Metadata, findings: &'a [Finding], stacks: &'a [StackGroup]) -> impl Fn(Rank) -> Option<&'a str> {
    let of_stacks: BTreeMap<_, _> =
        stacks.iter().flat_map(|group| group.members.iter().map(|&rank| (rank, &*group.place))).collect();
    move |rank| {
        let mut culprits = findings.iter().flat_map(|finding| &finding.culprits);
        let own = culprits.find_map(|it| it.why.place.as_deref().filter(|_| it.is(meta, rank)));
        own.or(of_stacks.get(&rank).copied())
    }
}

/// The culprits' first, and then by the number of waits between a rank and them.
fn columns<'a>(
    ranks: &Ranks,
    culprits: &Ranks,
    edges: &[Edge],
    place_of: impl Fn(Rank) -> Option<&'a str>,
) -> Vec<Vec<Members<'a>>> {
    let mut columns = Vec::new();
    let mut left = ranks.clone();
    let mut next = culprits.clone();
    while !left.is_empty() {
        if next.is_empty() || columns.len() == MAX_COLUMNS - 1 {
            next = left.clone();
        }
        // The ranks of a small deadlock may stand at one line, and still each wait for another.
        let is_apart = culprits.is_empty() && next.len() <= MAX_IN_COLUMN;
        let mut column: Vec<Members> = Vec::new();
        for &rank in &next {
            let place = place_of(rank).unwrap_or_default();
            let alike = column.iter().position(|members| !is_apart && members.places.contains(place));
            let index = alike.unwrap_or(column.len().min(MAX_IN_COLUMN - 1));
            column.resize_with(column.len().max(index + 1), Members::default);
            column[index].ranks.push(rank);
            column[index].places.insert(place);
        }
        columns.push(column);
        left = &left - &next;
        let nearest = edges.iter().filter(|edge| !edge.awaited.is_disjoint(&next));
        next = nearest.flat_map(|edge| edge.waiting.intersection(&left)).copied().collect();
    }
    columns
}

fn node(evidence: &Evidence, members: &Members, culprits: &Ranks, place: Rectangle) -> Node {
    let width = ((place.width - 20.0) / CHARACTER_WIDTH) as usize;
    let names = named(evidence.meta, &members.ranks);
    let stands = match Vec::from_iter(&members.places)[..] {
        [only] => (*only).to_owned(),
        ref several => format!("in {} places", several.len()),
    };
    // A second thread, or else the user's own line, gets a line to itself.
    let lines = match stands.split_once("; ").or(stands.rsplit_once(", ")) {
        Some((first, second)) if stands.chars().count() > width => vec![cut(first, width), cut(second, width)],
        _ => vec![cut(&stands, width)],
    };
    Node {
        who: if names.len() <= width * 4 / 5 { names.clone() } else { format!("{} ranks", members.ranks.len()) },
        lines,
        title: format!("{names}: {stands}"),
        is_culprit: culprits.contains(&members.ranks[0]),
        place,
    }
}

fn cut(text: &str, width: usize) -> String {
    if text.chars().count() <= width { text.into() } else { text.chars().take(width - 1).chain(['…']).collect() }
}

fn label(edge: &Edge) -> String {
    let seq = edge.seq.map(|seq| format!(" #{seq}")).unwrap_or_default();
    match edge.kind {
        Some(kind) => format!("{}{seq}", kind.name()),
        None if edge.seq.is_some() => format!("collective{seq}"),
        None => "waits for".into(),
    }
}

fn arrow(from: &Rectangle, to: &Rectangle, label: String) -> Arrow {
    let from_y = from.y + BOX_HEIGHT / 2.0;
    let to_y = to.y + BOX_HEIGHT / 2.0;
    if from.x < to.x {
        let from_x = from.x + from.width;
        let path = format!("M{from_x:.0} {from_y:.0} L{:.0} {to_y:.0}", to.x);
        return Arrow { path, label, x: from_x.midpoint(to.x), y: from_y.midpoint(to_y) - 6.0 };
    }
    // It leaves above the middle and arrives below, so that the two arrows of a deadlock stay apart.
    let bend = to.x - if from_y < to_y { 60.0 } else { 130.0 };
    let path = format!(
        "M{:.0} {:.0} C{bend:.0} {from_y:.0} {bend:.0} {to_y:.0} {:.0} {:.0}",
        from.x,
        from_y - 12.0,
        to.x,
        to_y + 12.0
    );
    Arrow { path, label, x: bend + 20.0, y: from_y.midpoint(to_y) + if from_y < to_y { -8.0 } else { 12.0 } }
}
