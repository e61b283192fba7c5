//! One rewrite per operator, which recognizes the stock plan and builds its adaptive replacement.

pub(crate) mod aggregate;
pub(crate) mod join;
pub(crate) mod window;
pub(crate) mod window_order;
pub(crate) mod write;
