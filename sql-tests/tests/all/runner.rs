//! The runner of `.slt` files, on files that a user might write.

use std::fs;

use datafusion::common::Result;
use datafusion_skew::Mode;
use datafusion_skew_slt_runner::{Variant, complete_file, run_file};

use crate::session::create_session;

crate::trials!(
    completing_an_empty_file_changes_nothing,
    a_file_with_a_byte_order_mark_is_completed,
    included_files_are_run,
    invalid_include_errors_name_the_file,
    completing_names_an_empty_include,
    failed_statement_clears_the_previous_strategies,
);

const FORCE: Variant = Variant { mode: Mode::Force, partition_count: 2, tiny_batch_size: None };

/// Completes a file that contains `text`, and returns its new contents. The file's directory also
/// has `empty.part`.
async fn complete_script(text: &str) -> Result<String> {
    let directory = tempfile::tempdir()?;
    let file = directory.path().join("mine.slt");
    fs::write(&file, text)?;
    fs::write(directory.path().join("empty.part"), "")?;
    complete_file(&file, &create_session(&[]).await?).await?;
    assert_eq!(directory.path().read_dir()?.count(), 2);
    Ok(fs::read_to_string(file)?)
}

/// Runs a file that contains `text`, and returns its error. The file's directory also has
/// `wrong.part` and `binary.part`.
async fn get_script_error(text: &str) -> Result<String> {
    let directory = tempfile::tempdir()?;
    let file = directory.path().join("mine.slt");
    fs::write(&file, text)?;
    fs::write(directory.path().join("wrong.part"), "query I\nSELECT 1\n----\n2\n")?;
    fs::write(directory.path().join("binary.part"), [0xff, 0xfe])?;
    Ok(run_file(&file, &create_session(&[]).await?, FORCE).await.unwrap_err().to_string())
}

async fn completing_an_empty_file_changes_nothing() -> Result<()> {
    assert_eq!(complete_script("").await?, "");
    Ok(())
}

async fn a_file_with_a_byte_order_mark_is_completed() -> Result<()> {
    assert_eq!(
        complete_script("\u{feff}query I\nSELECT 1\n----\n").await?,
        "query I\nSELECT 1\n----\n1\n"
    );
    Ok(())
}

async fn included_files_are_run() -> Result<()> {
    assert!(get_script_error("include wrong.part\n").await?.contains("mismatch"));
    assert!(get_script_error("\u{feff}include wrong.part\n").await?.contains("mismatch"));
    Ok(())
}

async fn invalid_include_errors_name_the_file() -> Result<()> {
    assert!(get_script_error("include mine.slt\n").await?.contains("mine.slt includes itself"));
    assert!(get_script_error("include *.absent\n").await?.contains("no file matches"));
    assert!(
        get_script_error("include binary.part\n").await?.contains("binary.part: stream did not")
    );
    Ok(())
}

async fn completing_names_an_empty_include() -> Result<()> {
    let error =
        complete_script("include empty.part\n\nquery I\nSELECT 1\n----\n").await.unwrap_err();
    assert!(error.to_string().contains("empty.part, which is shorter than 8 bytes"));
    Ok(())
}

async fn failed_statement_clears_the_previous_strategies() -> Result<()> {
    let text = "statement ok\nSELECT tenant, median(latency) FROM events GROUP BY 1\n\n\
                statement error\nSELECT nothing\n\n\
                statement ok\nASSERT STRATEGY salted\n";
    assert!(get_script_error(text).await?.contains("the strategies that ran are []"));
    Ok(())
}
