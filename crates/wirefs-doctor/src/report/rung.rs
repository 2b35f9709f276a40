//! The rungs of the ladder.

use serde::{Deserialize, Serialize};

use crate::units::{count, median};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layer {
    Link,
    Wire,
    Rpc,
    Disk,
    Nfs,
    Mount,
}

impl Layer {
    pub fn name(self) -> &'static str {
        ["link", "wire", "rpc", "disk", "nfs", "mount"][self as usize]
    }
}

/// As the client sees it: a read moves data from the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Read,
    Write,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Read, Self::Write];

    pub fn plural(self) -> &'static str {
        ["reads", "writes"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tcp,
    Rdma,
}

impl Transport {
    pub const BOTH: [Self; 2] = [Self::Tcp, Self::Rdma];

    pub fn name(self) -> &'static str {
        ["tcp", "rdma"][self as usize]
    }
}

/// A load: `streams` files or connections, each with `depth` blocks in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub block_bytes: u64,
    pub streams: u32,
    pub depth: u32,
}

/// The variant of one of the doctor's own `mount` rungs.
pub fn mount_variant(direct: bool, streams: u32) -> String {
    format!("{}, {}", if direct { "direct" } else { "buffered" }, count(streams, "stream"))
}

/// One way of loading one layer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rung {
    pub layer: Layer,
    /// Tells the rungs of a layer apart, and is the same from run to run.
    pub variant: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transport: Option<Transport>,
    /// The agent at the far end, when there are several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peer: Option<String>,
    /// The file that an imported rung came from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub imported: Option<String>,
    pub read: Option<Figure>,
    pub write: Option<Figure>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub search: Vec<SearchPoint>,
}

impl Rung {
    pub fn new(layer: Layer, variant: impl Into<String>, transport: Option<Transport>) -> Self {
        let (variant, search) = (variant.into(), Vec::new());
        Self {
            layer,
            variant,
            transport,
            peer: None,
            imported: None,
            read: None,
            write: None,
            search,
        }
    }

    pub fn figure(&self, direction: Direction) -> Option<&Figure> {
        [&self.read, &self.write][direction as usize].as_ref()
    }

    pub fn figure_mut(&mut self, direction: Direction) -> &mut Option<Figure> {
        match direction {
            Direction::Read => &mut self.read,
            Direction::Write => &mut self.write,
        }
    }

    pub fn add_sample(&mut self, direction: Direction, bytes_per_second: f64) -> &mut Figure {
        let figure = self.figure_mut(direction).get_or_insert_default();
        figure.samples.push(bytes_per_second.round());
        figure.bytes_per_second = median(figure.samples.iter().copied()).round();
        figure
    }

    pub fn label(&self) -> String {
        self.peer.as_ref().map_or(self.variant.clone(), |peer| format!("{} {peer}", self.variant))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Figure {
    /// The median of the samples.
    pub bytes_per_second: f64,
    pub samples: Vec<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shape: Option<Shape>,
    /// The data may have come from a cache, or gone no further than one.
    pub cached: bool,
    /// This figure over that of the layer `below`.
    pub share: Option<f64>,
    pub below: Option<Layer>,
}

impl Figure {
    /// Half the range of the samples, as a share of their median.
    pub fn spread(&self) -> Option<f64> {
        let low = self.samples.iter().copied().reduce(f64::min)?;
        let high = self.samples.iter().copied().reduce(f64::max)?;
        (self.samples.len() > 1 && self.bytes_per_second > 0.0)
            .then(|| (high - low) / 2.0 / self.bytes_per_second)
    }
}

/// One try of the `rpc` rung's search over connections and depth.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SearchPoint {
    pub direction: Direction,
    pub connections: u32,
    pub depth: u32,
    pub bytes_per_second: f64,
}
