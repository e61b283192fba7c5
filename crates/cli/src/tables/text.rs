//! Streaming the bytes of CSV and JSON files.

use std::io::{self, Read};
use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{GetResultPayload, ObjectMeta, ObjectStore, ObjectStoreExt};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::extension::get_compression;
use super::listing::Listing;

pub(super) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The end of the error message for a file in another encoding.
pub(super) const ENCODING_ADVICE: &str =
    "convert the file to UTF-8, for example with iconv -f UTF-16 or iconv -f LATIN1";

/// Blocks its thread, so it must not be read in an async task.
pub(super) type TextReader = Box<dyn Read + Send>;

/// Returns a reader of the decompressed bytes of `file`.
pub(super) async fn open_reader(store: &dyn ObjectStore, file: &ObjectMeta) -> Result<TextReader> {
    let compression = get_compression(file);
    match store.get(&file.location).await?.payload {
        GetResultPayload::File(file, _) => compression.convert_read(file),
        GetResultPayload::Stream(chunks) => {
            let chunks = compression.convert_stream(chunks.map_err(Into::into).boxed())?;
            Ok(Box::new(SyncIoBridge::new(StreamReader::new(chunks.map_err(io::Error::other)))))
        }
    }
}

/// Appends up to `byte_count` bytes of `reader` to `buffer`. Returns whether the input has ended.
pub(super) fn append_bytes(
    reader: &mut impl Read,
    buffer: &mut Vec<u8>,
    byte_count: usize,
) -> io::Result<bool> {
    Ok(reader.take(byte_count as u64).read_to_end(buffer)? < byte_count)
}

/// Runs `profile_file` on the files of `listing`, one for each core at a time, and returns the
/// results in the order of the files.
pub(super) fn profile_files<T: Send + 'static>(
    listing: &Listing,
    profile_file: impl Fn(&ObjectMeta, TextReader) -> Result<T> + Copy + Send + Sync + 'static,
) -> BoxStream<'static, Result<(ObjectMeta, T)>> {
    let store = Arc::clone(&listing.store);
    let run_task = move |file: ObjectMeta| {
        let store = Arc::clone(&store);
        async move {
            let reader = open_reader(store.as_ref(), &file).await?;
            let task = SpawnedTask::spawn_blocking(move || match profile_file(&file, reader) {
                Ok(profile) => Ok((file, profile)),
                Err(error) => Err(error.context(format!("/{}", file.location))),
            });
            task.join_unwind()
                .await
                .map_err(|error| DataFusionError::ExecutionJoin(error.into()))?
        }
    };
    let core_count = std::thread::available_parallelism().map_or(1, usize::from);
    stream::iter(listing.files.clone()).map(run_task).buffered(core_count).boxed()
}
