//! A finding: what cost time, and what would help.

use serde::{Deserialize, Serialize};

use crate::{Grade, Key, KeyUse};

/// Why a stage was slow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// One key holds many of the rows.
    HotKey,
    /// The hot key is NULL.
    NullKey,
    /// A join produces or tests many pairs from few input rows.
    FanOut,
    /// There are fewer keys than partitions.
    TooFewKeys,
    /// Several moderately frequent keys hash to the same partition.
    Collision,
    /// Tasks read similar row counts but different byte counts.
    WideRows,
    /// Tasks read little and spill much.
    LargeState,
    /// Tasks mostly wait for a table.
    SlowInput,
    /// Scan tasks read different amounts of data.
    FileLayout,
}

crate::display_as_json!(Cause);

impl Cause {
    /// All variants.
    pub const ALL: [Self; 9] = [
        Self::HotKey,
        Self::NullKey,
        Self::FanOut,
        Self::TooFewKeys,
        Self::Collision,
        Self::WideRows,
        Self::LargeState,
        Self::SlowInput,
        Self::FileLayout,
    ];

    /// Returns whether the cause is the distribution of an operator's keys.
    pub fn is_in_the_keys(self) -> bool {
        !matches!(self, Self::WideRows | Self::LargeState | Self::SlowInput | Self::FileLayout)
    }

    pub(crate) fn salting_helps(self, used_for: Option<KeyUse>) -> bool {
        matches!(self, Self::HotKey | Self::NullKey | Self::TooFewKeys | Self::Collision)
            && used_for != Some(KeyUse::Window)
    }

    /// Returns the advice for this cause, in an operator whose keys are `used_for` that purpose.
    pub(crate) fn get_advice(self, used_for: Option<KeyUse>) -> &'static str {
        match (self, used_for) {
            (Self::FanOut, _) => {
                "Form fewer pairs: aggregate before the join, stop at the first match, or search a \
                 range. Salting spreads the pairs but removes none."
            }
            (Self::Collision, _) => "Use another number of partitions, or route the keys apart.",
            (Self::WideRows, _) => "Drop wide columns before the exchange. Salting does not help.",
            (Self::LargeState, _) => "Keep less state, or give the query more memory.",
            (Self::SlowInput, _) => "Look at the storage. Salting does not help.",
            (Self::FileLayout, _) => {
                "Rewrite the table in files and row groups of even size. Salting does not help."
            }
            (_, Some(KeyUse::Window)) => {
                "Split the partition into ranges of its sort key. A salt would change the result."
            }
            (Self::NullKey, Some(KeyUse::Join)) => {
                "Keep the rows with a NULL key out of the exchange."
            }
            (_, Some(KeyUse::Join)) => "Split the key, and broadcast its rows of the other side.",
            (_, Some(KeyUse::Aggregate)) => "Salt the group, and merge its partial results.",
            (_, Some(KeyUse::Write)) => "Give the value several writers and files.",
            _ => "Add a column or a salt to the key.",
        }
    }
}

/// One reason for which a query was slow, or would have been on the stock operators.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    /// What is wrong.
    pub cause: Cause,
    /// The severity: the keys' grade if they are the cause, and otherwise the stage's.
    pub grade: Grade,
    /// The stage that lost the most time.
    pub stage_id: usize,
    /// The index of the operator's key profile in [`Report::keys`](crate::Report::keys).
    pub key_profile: Option<usize>,
    /// The SQL columns of those keys.
    pub columns: Vec<String>,
    /// The hot keys, in descending order of the work that they cause.
    pub hot_keys: Vec<Key>,
    /// The modelled nanoseconds that the cause added to the critical path in this run.
    pub time_lost: u64,
    /// The mitigations that the extension applied, if any.
    pub done: Option<String>,
    /// How to mitigate this cause.
    pub advice: String,
    /// Whether salting the key would remove the cause.
    pub salting_helps: bool,
}
