//! The strategy that an operator chose, with its reason and statistics.

use std::fmt;

use crate::{DataSize, RuntimeStatistics};

/// The ways to run an operator, from the least to the most specialised.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Strategy {
    /// DataFusion's own operators.
    Stock,
    /// The adaptive operator, with no key split.
    Plain,
    /// A join whose hot keys are processed by all partitions.
    SplitBroadcast,
    /// An aggregate whose hot groups are split, aggregated in parallel and merged.
    Salted,
    /// A window whose hot partitions are range-partitioned by the sort key.
    RangeSplit,
    /// An aggregate over a join, whose inputs are aggregated before the join (eager aggregation).
    PreAggregated,
    /// A partitioned write whose hot values have several files.
    SplitWrite,
}

impl Strategy {
    /// All strategies, in declaration order.
    pub const ALL: [Self; 7] = [
        Self::Stock,
        Self::Plain,
        Self::SplitBroadcast,
        Self::Salted,
        Self::RangeSplit,
        Self::PreAggregated,
        Self::SplitWrite,
    ];
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stock => "stock",
            Self::Plain => "plain",
            Self::SplitBroadcast => "split_broadcast",
            Self::Salted => "salted",
            Self::RangeSplit => "range_split",
            Self::PreAggregated => "pre_aggregated",
            Self::SplitWrite => "split_write",
        })
    }
}

/// One operator's strategy, with its reason and statistics. It contains no key values.
#[derive(Debug, Clone, PartialEq)]
pub struct Decision {
    /// How the operator runs.
    pub strategy: Strategy,
    /// Why the strategy was chosen, as a sentence for the user.
    pub reason: String,
    /// The number of keys that were split.
    pub split_key_count: usize,
    /// The total number of splits of those keys.
    pub split_count: usize,
    /// Other rewrites that ran, each named after the setting that turns it off, with its reason.
    pub rewrites: Vec<(&'static str, String)>,
    /// The statistics of each input, with the input's name.
    pub statistics: Vec<(&'static str, RuntimeStatistics)>,
    /// The row count and stored size of each file that was written.
    pub files: Vec<DataSize>,
}

impl Decision {
    /// Creates a decision with no split keys.
    pub fn new(strategy: Strategy, reason: impl Into<String>) -> Self {
        Self {
            strategy,
            reason: reason.into(),
            split_key_count: 0,
            split_count: 0,
            rewrites: Vec::new(),
            statistics: Vec::new(),
            files: Vec::new(),
        }
    }

    /// Creates a decision for `strategy` if `split_key_count` is positive, and for
    /// [`Strategy::Plain`] otherwise.
    pub fn from_split_keys(
        strategy: Strategy,
        split_key_count: usize,
        reason: impl Into<String>,
    ) -> Self {
        let strategy = if split_key_count > 0 { strategy } else { Strategy::Plain };
        Self { split_key_count, ..Self::new(strategy, reason) }
    }

    /// Adds the statistics of one input.
    pub fn with_statistics(mut self, input: &'static str, statistics: RuntimeStatistics) -> Self {
        self.statistics.push((input, statistics));
        self
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "strategy={}, reason=\"{}\"", self.strategy, self.reason)?;
        if self.split_key_count > 0 {
            write!(f, ", split_keys={}", self.split_key_count)?;
        }
        for (rewrite, reason) in &self.rewrites {
            write!(f, ", {rewrite}=\"{reason}\"")?;
        }
        if let Some(max_file_bytes) = self.files.iter().map(|file| file.byte_count).max() {
            write!(f, ", files={}, largest_file_bytes={max_file_bytes}", self.files.len())?;
        }
        for (input, statistics) in &self.statistics {
            write!(f, ", {input}={{{statistics}}}")?;
        }
        Ok(())
    }
}
