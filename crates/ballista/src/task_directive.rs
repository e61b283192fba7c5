//! The scheduler's instruction to a stage's tasks, which is sent as a configuration extension.

use std::any::Any;

use datafusion::common::config::{ConfigEntry, ConfigExtension, ExtensionOptions};
use datafusion::common::{DataFusionError, Result};
use serde::{Deserialize, Serialize};

/// How an executor must run the tasks of a stage.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) enum TaskDirective {
    /// The scheduler has not prepared the stage, so its operators must stay stock.
    #[default]
    Measure,
    /// Rewrite the plan. `ordered` sets
    /// [`datafusion_skew::distributed::TaskRewriter::requires_ordering`].
    Rewrite { ordered: bool },
    /// Fail the job with this message. A scheduler hook has no other way to report an error to the
    /// client.
    Fail(String),
}

impl ConfigExtension for TaskDirective {
    const PREFIX: &'static str = "skew_task";
}

impl ExtensionOptions for TaskDirective {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, _: &str, json: &str) -> Result<()> {
        *self = serde_json::from_str(json).map_err(|e| DataFusionError::External(e.into()))?;
        Ok(())
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        vec![ConfigEntry {
            key: format!("{}.orders", Self::PREFIX),
            value: serde_json::to_string(self).ok(),
            description: "Set by the scheduler for each stage.",
        }]
    }
}
