//! Installs the extension in a session.

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;

use crate::optimizer::{DistributeByRule, WindowFilterRule, WriteOrderRule};
use crate::report::QueryHistory;
use crate::{SkewConfig, SkewRule, table_functions};

/// Adds the extension to a session.
pub trait SessionStateBuilderExt {
    /// Appends [`SkewRule`] to the physical optimizer, and registers the `skew.*` settings, the
    /// table functions `skew_stages()` and `skew_keys()`, and a plan for `DISTRIBUTE BY`.
    ///
    /// Call it after `with_config`, which replaces all settings, and after adding your own physical
    /// optimizer rules. An existing [`SkewConfig`] in the configuration is kept.
    #[must_use]
    fn with_skew(self) -> Self;
}

impl SessionStateBuilderExt for SessionStateBuilder {
    fn with_skew(mut self) -> Self {
        let config = self.config().get_or_insert_default();
        config.set_extension(Arc::new(QueryHistory::default()));
        let extensions = &mut config.options_mut().extensions;
        if extensions.get::<SkewConfig>().is_none() {
            extensions.insert(SkewConfig::default());
        }
        self.table_functions()
            .get_or_insert_default()
            .extend(table_functions::create_table_functions());
        let physical_rules = &mut self.physical_optimizers().get_or_insert_default().rules;
        physical_rules.insert(0, Arc::new(WriteOrderRule));
        self.with_analyzer_rule(Arc::new(DistributeByRule))
            .with_analyzer_rule(Arc::new(WindowFilterRule))
            .with_physical_optimizer_rule(Arc::new(SkewRule::new()))
    }
}
