//! The `skew.*` settings.

use std::any::Any;
use std::fmt;
use std::str::FromStr;

use datafusion::common::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use datafusion::common::{DataFusionError, Result, config_datafusion_err, config_err};
use datafusion_skew_core::Policy;
use datafusion_skew_report::Thresholds;

/// What the extension does to a plan.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// The plan is stock DataFusion's, node for node.
    Off,
    /// Stock operators, with metrics.
    Observe,
    /// Rewrites operators where the run-time statistics show a benefit.
    Auto,
    /// Rewrite every supported operator, and treat some keys as hot however small the input.
    Force,
}

impl Mode {
    const ALL: [Self; 4] = [Self::Off, Self::Observe, Self::Auto, Self::Force];

    /// Returns whether this mode may replace stock operators, as `Auto` and `Force` do.
    pub fn rewrites(self) -> bool {
        matches!(self, Self::Auto | Self::Force)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Off => "off",
            Self::Observe => "observe",
            Self::Auto => "auto",
            Self::Force => "force",
        })
    }
}

impl FromStr for Mode {
    type Err = DataFusionError;

    fn from_str(text: &str) -> Result<Self> {
        let mode = Self::ALL.into_iter().find(|mode| mode.to_string().eq_ignore_ascii_case(text));
        mode.ok_or_else(|| {
            config_datafusion_err!("the mode must be off, observe, auto or force, not {text:?}")
        })
    }
}

/// A type that a setting can have.
trait SettingValue: FromStr + fmt::Display {
    /// Describes the valid values in error messages.
    const EXPECTED: &str;

    fn is_valid(&self) -> bool {
        true
    }
}

impl SettingValue for Mode {
    const EXPECTED: &str = "off, observe, auto or force";
}

impl SettingValue for bool {
    const EXPECTED: &str = "true or false";
}

impl SettingValue for u64 {
    const EXPECTED: &str = "a whole number, 0 or more";
}

impl SettingValue for f64 {
    const EXPECTED: &str = "a number, 1 or more";

    fn is_valid(&self) -> bool {
        self.is_finite() && *self >= 1.0
    }
}

/// Parses and validates `text` as the value of the setting `skew.{key}`.
fn parse_setting<T: SettingValue>(key: &str, text: &str) -> Result<T> {
    let value = text.trim().to_lowercase().parse().ok().filter(T::is_valid);
    value.ok_or_else(|| config_datafusion_err!("skew.{key} must be {}, not {text:?}", T::EXPECTED))
}

/// Defines [`SkewConfig`]. DataFusion's `extensions_options!` is not used because it lists entries
/// without their prefix, which hides them from `SHOW skew.mode`, and cannot validate a value.
macro_rules! settings {
    ($(#[doc = $doc:literal] $name:ident: $type:ty = $default:expr,)*) => {
        /// The `skew.*` settings. Change them with `SET`, or pass a value of this type to
        /// `SessionConfig::with_option_extension`.
        #[derive(Debug, Clone, PartialEq)]
        #[non_exhaustive]
        pub struct SkewConfig {
            $(#[doc = $doc] pub $name: $type,)*
            /// Show hot key values in reports and in `skew_keys()`. They may come from rows that
            /// a view hides from the caller, so this is off by default and SQL cannot change it.
            pub reveal_keys: bool,
            /// Reject every `SET skew.*`. SQL cannot change this either.
            pub locked: bool,
        }

        impl Default for SkewConfig {
            fn default() -> Self {
                Self { $($name: $default,)* reveal_keys: false, locked: false }
            }
        }

        impl SkewConfig {
            fn set_value(&mut self, key: &str, text: &str) -> Result<()> {
                match key {
                    $(stringify!($name) => self.$name = parse_setting(key, text)?,)*
                    _ => return config_err!("there is no setting {:?}", format!("skew.{key}")),
                }
                Ok(())
            }

            fn list_entries(&self) -> Vec<ConfigEntry> {
                vec![$(ConfigEntry {
                    key: concat!("skew.", stringify!($name)).into(),
                    value: Some(self.$name.to_string()),
                    description: $doc.trim_ascii(),
                },)*]
            }
        }
    };
}

settings! {
    /// What the extension does: `off`, `observe`, `auto` or `force`.
    mode: Mode = Mode::Auto,
    /// A key is hot above this many times the fair share of one of 200 partitions.
    factor: f64 = Policy::default().skew_factor,
    /// A key is hot only if it causes at least this many rows or pairs.
    min_rows: u64 = Policy::default().min_rows,
    /// The maximum size in bytes of the hot build rows that a join broadcasts.
    broadcast_bytes: u64 = 256 << 20,
    /// The number of salts for each hot key, up to 1024. With 0, it is sized for each key.
    salts: u64 = 0,
    /// Build rows per key from which a join under an aggregate is pre-aggregated.
    fan_out: f64 = Policy::default().fan_out_threshold,
    /// The maximum number of rows in a file of a partitioned write.
    file_rows: u64 = 2_000_000,
    /// The minimum time lost for a finding, as a percentage of the query's time.
    lost_percent: u64 = 10,
    /// The minimum time lost, in milliseconds, for a finding that no hot key explains.
    lost_millis: u64 = 100,
    /// A stage raises an alert if its largest partition is above this many times the median.
    alert_ratio: f64 = 5.0,
    /// An alert also needs that partition to be above this many bytes.
    alert_bytes: u64 = 128 << 20,
    /// The number of a session's recent queries that `skew_stages()` and `skew_keys()` show.
    history: u64 = 16,
    /// Replace hash joins.
    joins: bool = true,
    /// Replace sort-merge joins whose inputs would have to be sorted.
    sort_merge_joins: bool = true,
    /// Replace aggregates.
    aggregates: bool = true,
    /// Replace windows.
    windows: bool = true,
    /// Split a join's hot keys.
    split_broadcast: bool = true,
    /// Salt an aggregate's hot groups.
    salted: bool = true,
    /// Split a window's hot partitions into ranges.
    range_split: bool = true,
    /// Compute aggregates over whole window partitions with no sort and no shuffle.
    whole_partitions: bool = true,
    /// Drop rows that a filter on their rank would drop, before they are sorted.
    top_n: bool = true,
    /// Replace partitioned writes, and give a hot value several files.
    split_write: bool = true,
    /// Aggregate the sides of a join that fans out before forming their product.
    pre_aggregated: bool = true,
    /// In a semi, anti or mark join, keep only the build rows that decide whether a key matches.
    key_summaries: bool = true,
    /// Search a large key's sorted rows for a join's range conditions.
    range_search: bool = true,
    /// Build a join on its other side when that proves smaller.
    swap_sides: bool = true,
    /// Use fewer partitions for a small input, down to one.
    coalesce: bool = true,
    /// For tests: with a seed other than 0, operators act on deliberately wrong statistics.
    scramble: u64 = 0,
}

impl SkewConfig {
    /// Returns the `skew.*` settings in `options`, or the defaults if it has none.
    pub fn of(options: &ConfigOptions) -> Self {
        options.extensions.get().cloned().unwrap_or_default()
    }

    /// Returns the thresholds for findings and alerts.
    pub fn thresholds(&self) -> Thresholds {
        Thresholds {
            lost_share: self.lost_percent as f64 / 100.0,
            lost_millis: self.lost_millis,
            // A state that grows with its group takes at least a byte for each row.
            state_bytes: self.min_rows,
            alert_ratio: self.alert_ratio,
            alert_bytes: self.alert_bytes,
        }
    }

    /// Returns the policy for an operator with `partition_count` partitions.
    pub fn policy(&self, partition_count: usize) -> Policy {
        Policy {
            partition_count,
            skew_factor: self.factor,
            min_rows: self.min_rows,
            fan_out_threshold: self.fan_out,
            max_morsel_bytes: None,
            fixed_salt_count: (self.salts > 0).then_some(self.salts as usize),
            force: self.mode == Mode::Force,
            scramble_seed: (self.scramble > 0).then_some(self.scramble),
        }
    }
}

impl ConfigExtension for SkewConfig {
    const PREFIX: &'static str = "skew";
}

impl ExtensionOptions for SkewConfig {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        if self.locked {
            return config_err!("the skew.* settings are locked by this service");
        }
        if key == "salts" && parse_setting::<u64>(key, value)? > Policy::MAX_SALTS as u64 {
            return config_err!("skew.salts must be at most {}, not {value}", Policy::MAX_SALTS);
        }
        self.set_value(key, value)
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        self.list_entries()
    }
}
