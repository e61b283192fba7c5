//! Serializes the steps of a salted aggregate, so that they can be sent to executors.

use std::num::NonZeroUsize;
use std::sync::Arc;

use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::{Result, internal_err, not_impl_err};
use datafusion::execution::TaskContext;
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use datafusion_proto::physical_plan::{
    ComposedPhysicalExtensionCodec, PhysicalExtensionCodec, PhysicalProtoConverterExtension,
};
use datafusion_skew::distributed::{SaltedStep, SaltedStepExec};

use crate::Plan;

type Codec = Arc<dyn PhysicalExtensionCodec>;

/// Returns a codec that tries `base_codec` (Ballista's default if `None`), and then
/// [`SaltedStepCodec`].
pub(crate) fn extend_codec(base_codec: Option<Codec>) -> Codec {
    let base_codec =
        base_codec.unwrap_or_else(|| Arc::new(BallistaPhysicalExtensionCodec::default()));
    let step_codec = Arc::new(SaltedStepCodec { base_codec: Arc::clone(&base_codec) });
    Arc::new(ComposedPhysicalExtensionCodec::new(vec![base_codec, step_codec]))
}

/// Encodes a [`SaltedStepExec`] as its salt count (a little-endian `u32`, 0 for the merge step),
/// followed by its stock partial aggregate.
#[derive(Debug)]
struct SaltedStepCodec {
    /// Encodes the functions in that aggregate.
    base_codec: Codec,
}

impl PhysicalExtensionCodec for SaltedStepCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Plan],
        context: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        let (Some((salt_count, partial)), [input]) = (bytes.split_first_chunk(), inputs) else {
            return internal_err!(
                "cannot decode a salted step: expected at least 4 bytes and 1 input, got {} bytes and {} inputs",
                bytes.len(),
                inputs.len()
            );
        };
        let salt_count = NonZeroUsize::new(u32::from_le_bytes(*salt_count) as usize);
        let step = salt_count.map_or(SaltedStep::Merge, SaltedStep::Salt);
        let partial =
            physical_plan_from_bytes_with_extension_codec(partial, context, &*self.base_codec)?;
        Ok(Arc::new(SaltedStepExec::try_new(step, partial, Arc::clone(input))?))
    }

    fn try_encode(
        &self,
        node: Plan,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(node) = node.downcast_ref::<SaltedStepExec>() else {
            return not_impl_err!("{} cannot be sent to an executor", node.name());
        };
        let salt_count = match node.step() {
            SaltedStep::Salt(salt_count) => salt_count.get() as u32,
            SaltedStep::Merge => 0,
        };
        bytes.extend(salt_count.to_le_bytes());
        let partial = Arc::clone(node.partial());
        bytes.extend(physical_plan_to_bytes_with_extension_codec(partial, &*self.base_codec)?);
        Ok(())
    }
}
