//! Spill files.
//!
//! An operator may have thousands of partitions, so they share a few files instead of having one
//! each. Every batch is a separate Arrow IPC stream at an offset in one of those files.

use std::fmt;
use std::fs::File;
use std::io::{BufReader, Seek, SeekFrom, Write};
use std::sync::{Arc, Weak};

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::{
    DataFusionError, Result, internal_datafusion_err, resources_datafusion_err,
};
use datafusion::execution::DiskManager;
use datafusion::execution::spill_file::{SpillFile, SpillWriter};
use datafusion::physical_plan::metrics::SpillMetrics;
use parking_lot::Mutex;

use crate::kernels::compact_array;

/// A file is closed once it reaches this size. It is deleted when its last batch is dropped, so
/// smaller files release disk space sooner.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// Writes one operator's batches to spill files.
#[derive(Debug)]
pub(crate) struct SpillStore {
    operator_name: String,
    disk_manager: Arc<DiskManager>,
    metrics: SpillMetrics,
    /// The file that the next batch is appended to, unless all of its batches have been dropped.
    open_file: Mutex<Weak<SharedSpillFile>>,
}

/// A temporary file that is shared by the [`SpilledBatch`]es in it.
struct SharedSpillFile {
    /// The writer and the file's length in bytes, or `None` once the file is closed.
    writer: Mutex<Option<(Box<dyn SpillWriter>, u64)>>,
    file: Arc<dyn SpillFile>,
}

/// A handle to one batch in a spill file. The file exists as long as any handle to it does.
#[derive(Debug)]
pub(crate) struct SpilledBatch {
    shared_file: Arc<SharedSpillFile>,
    offset: u64,
}

impl fmt::Debug for SharedSpillFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.file.path().fmt(f)
    }
}

impl SpillStore {
    /// Returns `None` if `disk_manager` does not allow temporary files.
    pub(super) fn new(
        operator_name: &str,
        disk_manager: &Arc<DiskManager>,
        metrics: SpillMetrics,
    ) -> Option<Self> {
        disk_manager.tmp_files_enabled().then(|| Self {
            operator_name: operator_name.into(),
            disk_manager: Arc::clone(disk_manager),
            metrics,
            open_file: Mutex::default(),
        })
    }

    /// Spills `columns`, which must not be empty, as one batch. Returns its handle and the number of
    /// bytes written.
    pub(crate) fn write_batch(&self, columns: &[ArrayRef]) -> Result<(SpilledBatch, u64)> {
        let columns = columns.iter().map(|column| Ok(("", compact_array(column)?)));
        let batch = RecordBatch::try_from_iter(columns.collect::<Result<Vec<_>>>()?)?;
        let mut encoder = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
        encoder.write(&batch)?;
        let bytes = encoder.into_inner()?;
        let spilled = self.append_bytes(&bytes).map_err(|error| {
            resources_datafusion_err!(
                "{} cannot spill to disk: {}",
                self.operator_name,
                error.message()
            )
        })?;
        self.metrics.spilled_rows.add(batch.num_rows());
        self.metrics.spilled_bytes.add(bytes.len());
        Ok((spilled, bytes.len() as u64))
    }

    fn append_bytes(&self, bytes: &[u8]) -> Result<SpilledBatch> {
        let mut open_file = self.open_file.lock();
        let shared_file = open_file.upgrade().map_or_else(|| self.create_file(), Ok)?;
        // The file is reopened below only if the write succeeds and leaves it under `MAX_FILE_BYTES`.
        *open_file = Weak::new();
        let (mut writer, offset) = shared_file.writer.lock().take().ok_or_else(|| {
            let path = shared_file.file.path();
            internal_datafusion_err!("cannot append to spill file {path:?}: its writer is closed")
        })?;
        writer.write_all(bytes)?;
        writer.flush()?;
        match offset + bytes.len() as u64 {
            MAX_FILE_BYTES.. => writer.finish()?,
            end => {
                *shared_file.writer.lock() = Some((writer, end));
                *open_file = Arc::downgrade(&shared_file);
            }
        }
        Ok(SpilledBatch { shared_file, offset })
    }

    fn create_file(&self) -> Result<Arc<SharedSpillFile>> {
        let file = self.disk_manager.create_tmp_file(&self.operator_name)?;
        self.metrics.spill_file_count.add(1);
        Ok(Arc::new(SharedSpillFile { writer: Mutex::new(Some((file.open_writer()?, 0))), file }))
    }
}

impl SpilledBatch {
    /// Reads the batch from disk. It can be read any number of times.
    pub(crate) fn read_batch(&self) -> Result<RecordBatch> {
        let path = self.shared_file.file.path().ok_or_else(|| {
            DataFusionError::NotImplemented("datafusion-skew spills only to local files".into())
        })?;
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(self.offset))?;
        let batch = StreamReader::try_new(BufReader::new(file), None)?.next().transpose()?;
        batch.ok_or_else(|| {
            let (path, offset) = (path.display(), self.offset);
            internal_datafusion_err!("spill file {path} has no record batch at offset {offset}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::test_arrays::generate_arrays;

    #[test]
    fn batches_of_every_type_round_trip_through_one_file() {
        let disk_manager = Arc::new(DiskManager::builder().build().unwrap());
        let metrics = SpillMetrics::new(&Default::default(), 0);
        let store = SpillStore::new("test", &disk_manager, metrics).unwrap();
        let arrays = generate_arrays(50);
        let handles: Vec<_> =
            arrays.chunks(2).map(|columns| store.write_batch(columns).unwrap().0).collect();
        for (handle, expected) in handles.iter().zip(arrays.chunks(2)).rev() {
            assert!(Arc::ptr_eq(&handle.shared_file, &handles[0].shared_file));
            assert_eq!(handle.read_batch().unwrap().columns(), expected);
        }

        let path = handles[0].shared_file.file.path().unwrap().to_owned();
        assert!(path.exists());
        drop(handles);
        assert!(!path.exists());
    }
}
