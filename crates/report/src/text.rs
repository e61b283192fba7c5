//! Formats the report for a terminal.

use std::fmt;

use datafusion_skew_core::MIN_VIRTUAL_PARTITION_COUNT;
use itertools::Itertools;

use crate::{Finding, Key, KeyProfile, Report, Stage, Status};

/// Stages below this share of the query's CPU time are omitted.
const MIN_SHOWN_CPU_SHARE: f64 = 0.02;
/// This limit and the next two keep the output to one screen.
const MAX_SHOWN_FINDINGS: usize = 3;
const MAX_SHOWN_KEYS: usize = 3;
const MAX_TEXT_CHARS: usize = 48;

pub(crate) fn nanos_to_seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}

/// Formats `number` with three or four digits and an SI suffix, such as `12.8M`.
pub(crate) fn format_count(number: u64) -> String {
    match [(1e12, 'T'), (1e9, 'G'), (1e6, 'M'), (1e3, 'k')].iter().find(|u| number as f64 >= u.0) {
        Some((unit, suffix)) if number >= 10_000 => format!("{:.1}{suffix}", number as f64 / unit),
        _ => number.to_string(),
    }
}

/// Truncates user data to [`MAX_TEXT_CHARS`], and escapes line breaks and terminal control
/// characters.
fn sanitize_text(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ if c.is_alphanumeric() => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    let ellipsis = if text.chars().count() > MAX_TEXT_CHARS { "…" } else { "" };
    text.chars().take(MAX_TEXT_CHARS).map(escape).collect::<String>() + ellipsis
}

impl Key {
    /// Returns the key's value, or a placeholder if it is empty or hidden.
    pub(crate) fn get_label(&self) -> &str {
        match self.key.as_deref() {
            Some("") => "(empty)",
            Some(key) => key,
            None if self.is_null => "(hidden, with a NULL)",
            None => "(hidden)",
        }
    }

    /// Formats the key's share of the work, its rows and its pairs.
    pub(crate) fn format_work(&self) -> String {
        let pairs = if self.pairs > self.rows {
            format!(", {} pairs", format_count(self.pairs))
        } else {
            String::new()
        };
        format!("{:.1}% of the work, {} rows{pairs}", self.share * 100.0, format_count(self.rows))
    }
}

impl KeyProfile {
    /// Formats a title such as `join on user_id`.
    pub(crate) fn format_title(&self) -> String {
        match self.columns.is_empty() {
            true => format!("{} with no key", self.used_for),
            false => {
                format!(
                    "{} on {}",
                    self.used_for,
                    self.columns.iter().map(|c| sanitize_text(c)).join(", ")
                )
            }
        }
    }
}

impl Report {
    /// Formats a headline such as `hot key in the join on user_id`.
    pub(crate) fn format_headline(&self, finding: &Finding) -> String {
        let cause = finding.cause.to_string().replace("fan_", "fan-").replace('_', " ");
        match finding.key_profile.and_then(|profile| self.keys.get(profile)) {
            Some(keys) => format!("{cause} in the {}", keys.format_title()),
            None => cause,
        }
    }

    /// Summarises the top findings on one screen: the stage, the keys, the time lost, and the
    /// mitigation or advice.
    pub fn verdict(&self) -> String {
        let (critical_path_seconds, partitions) =
            (nanos_to_seconds(self.critical_path.cpu_time), self.partitions);
        let finding_summary = match self.findings.len() {
            0 => "no finding".into(),
            1 => "1 finding".into(),
            finding_count => format!("{finding_count} findings"),
        };
        let status_suffix = match self.status {
            Status::Succeeded => String::new(),
            other => format!(" ({other})"),
        };
        let mut lines = vec![format!(
            "skew: {finding_summary}{status_suffix}; the critical path on {partitions} cores is {critical_path_seconds:.3} s (a model)"
        )];
        for (rank, finding) in (1..).zip(self.findings.iter().take(MAX_SHOWN_FINDINGS)) {
            let Finding { grade, stage_id, hot_keys, advice, .. } = finding;
            let stage = self.stages.get(*stage_id).map_or("", |stage| &stage.name);
            let lost_seconds = nanos_to_seconds(finding.time_lost);
            lines.push(format!("{rank}. {} ({grade})", self.format_headline(finding)));
            lines.push(format!("   lost   {lost_seconds:.3} s in stage {stage_id}: {stage}"));
            for key in hot_keys.iter().take(MAX_SHOWN_KEYS).filter(|_| !finding.columns.is_empty())
            {
                lines.push(format!(
                    "   key    {}: {}",
                    sanitize_text(key.get_label()),
                    key.format_work()
                ));
            }
            lines.push(match &finding.done {
                Some(done) => format!("   done   {done}"),
                None => format!("   helps  {advice}"),
            });
        }
        lines.join("\n")
    }
}

/// The top keys as a table, below a summary.
impl fmt::Display for KeyProfile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let salts = self.top.iter().map(|key| key.salts).max().unwrap_or(1);
        writeln!(f, "rows: {} ({} sampled)", self.rows, self.sampled_rows)?;
        writeln!(f, "NULL share: {:.1}%", self.null_share * 100.0)?;
        writeln!(f, "shape: {}", self.shape.to_string().replace('_', " "))?;
        let peak = self.virtual_partitions.peak_over_mean;
        writeln!(
            f,
            "grade: {} (peak/mean is {peak:.1} over {MIN_VIRTUAL_PARTITION_COUNT} partitions)",
            self.grade
        )?;
        let advice = if salts == 1 { " (no key is hot)" } else { "" };
        writeln!(f, "suggested salts at {} partitions: {salts}{advice}", self.hashed_work.len())?;
        write!(f, "\nrank    share          rows  error (95%)  salts  key")?;
        for (rank, key @ Key { rows, rows_error, salts, .. }) in (1..).zip(&self.top) {
            write!(f, "\n{rank:>4}  {:>6.2}%  {rows:>12}", key.share * 100.0)?;
            write!(
                f,
                "  {:>11}  {salts:>5}  {}",
                format!("±{rows_error}"),
                sanitize_text(key.get_label())
            )?;
        }
        Ok(())
    }
}

/// One line for each stage with at least 2% of the CPU time, and then the critical path.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = &self.critical_path;
        writeln!(f, "stage  tasks  CPU (s)  peak/mean  strategy         work")?;
        for stage in &self.stages {
            if stage.cpu_time() as f64 >= MIN_SHOWN_CPU_SHARE * path.total_cpu_time as f64 {
                let Stage { stage_id, name, strategy, reason, balance, .. } = stage;
                let (cpu, peak) =
                    (nanos_to_seconds(stage.cpu_time()), balance.task_time.peak_over_mean);
                write!(f, "{stage_id:>5}  {:>5}  {cpu:>7.3}  {peak:>9.2}", stage.tasks.len())?;
                write!(f, "  {strategy:<15}  {name}")?;
                if !stage.operators.is_empty() {
                    write!(f, " ({reason})")?;
                }
                writeln!(f)?;
            }
        }
        write!(
            f,
            "critical path on {} cores (a model): {:.3} s; balanced: {:.3} s; total CPU: {:.3} s",
            self.partitions,
            nanos_to_seconds(path.cpu_time),
            nanos_to_seconds(path.balanced_cpu_time),
            nanos_to_seconds(path.total_cpu_time),
        )
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn key_text_is_escaped_and_truncated() {
        assert_eq!(
            super::sanitize_text("é \"a\"\n\u{1b}[2J\u{202e}"),
            r#"é "a"\n\u{1b}[2J\u{202e}"#
        );
        assert_eq!(super::sanitize_text(&"x".repeat(500)).chars().count(), 49);
    }
}
