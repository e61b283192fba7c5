//! Reads and parses the SQL script.

use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::{DFParserBuilder, Statement};
use datafusion::sql::sqlparser::dialect::dialect_from_str;

#[derive(Debug, clap::Args)]
pub(crate) struct SqlSource {
    /// A file of SQL statements. Without it or -c, they are read from standard input.
    file: Option<PathBuf>,

    /// SQL statements.
    #[arg(
        short = 'c',
        long = "command",
        value_name = "SQL",
        conflicts_with = "file",
        allow_hyphen_values = true
    )]
    sql: Option<String>,
}

impl SqlSource {
    /// Returns the SQL from `-c`, the file or standard input.
    pub(crate) fn read_sql(self) -> Result<String> {
        match (self.sql, self.file.filter(|file| file.as_os_str() != "-")) {
            (Some(sql), _) => Ok(sql),
            (_, Some(file)) => std::fs::read_to_string(&file)
                .with_context(|| format!("cannot read {}", file.display())),
            _ => io::read_to_string(io::stdin()).context("cannot read standard input"),
        }
    }
}

/// Parses all statements in `sql`, so that a syntax error is found before any of them runs.
pub(crate) fn parse_statements(sql: &str, session: &SessionContext) -> Result<Vec<Statement>> {
    let config = session.copied_config();
    let options = &config.options().sql_parser;
    let dialect = dialect_from_str(options.dialect)
        .ok_or_else(|| anyhow!("unknown SQL dialect {}", options.dialect))?;
    let parser =
        DFParserBuilder::new(sql.trim_start_matches('\u{feff}')).with_dialect(dialect.as_ref());
    let statements =
        parser.with_recursion_limit(options.recursion_limit.into()).build()?.parse_statements()?;
    ensure!(!statements.is_empty(), "there is no SQL statement to run");
    Ok(statements.into())
}
