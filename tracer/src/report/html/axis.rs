//! The one time axis that the heat map and the steps share.

use crate::timeline::{Interval, UnixNanos};

/// All lengths are in the units of the page's pictures.
pub const WIDTH: f64 = 1100.0;
/// The labels of rows stand to the left of this.
pub const MARGIN: f64 = 130.0;
const MAX_TICKS: f64 = 12.0;

#[derive(Debug)]
pub struct Axis {
    extent: Interval,
    pub ticks: Vec<Tick>,
}

#[derive(Debug)]
pub struct Tick {
    pub x: f64,
    pub label: String,
}

#[derive(Debug)]
pub struct Rectangle {
    pub x: f64,
    pub y: f64,
    pub width: f64,
    pub height: f64,
}

impl std::fmt::Display for Rectangle {
    /// As the attributes of a `rect`.
    fn fmt(&self, output: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { x, y, width, height } = self;
        write!(output, "x={x:.1} y={y:.1} width={width:.1} height={height:.1}")
    }
}

impl Axis {
    pub fn new(extent: Interval) -> Self {
        let seconds = (extent.nanos() as f64 / 1e9).max(0.001);
        let magnitude = 10f64.powf((seconds / MAX_TICKS).log10().floor());
        let pitches = [1.0, 2.0, 5.0].map(|factor| factor * magnitude);
        let pitch = pitches.into_iter().find(|pitch| seconds / pitch <= MAX_TICKS).unwrap_or(10.0 * magnitude);
        let decimals = (-pitch.log10().floor()).max(0.0) as usize;
        let mut axis = Self { extent, ticks: Vec::new() };
        for number in 0..(seconds / pitch - 0.3).ceil() as u32 {
            let time = f64::from(number) * pitch;
            axis.ticks
                .push(Tick { x: axis.x(extent.from.plus((time * 1e9) as u64)), label: format!("{time:.decimals$} s") });
        }
        axis
    }

    pub fn x(&self, time: UnixNanos) -> f64 {
        let share = time.since(self.extent.from) as f64 / self.extent.nanos().max(1) as f64;
        ((MARGIN + share.min(1.0) * (WIDTH - MARGIN)) * 10.0).round() / 10.0
    }
}
