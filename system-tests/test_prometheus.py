"""Validation of the metrics and the alert rules with promtool."""

import subprocess

from conftest import HOT_JOIN_SQL, ROOT, run_dfskew


def run_promtool(*arguments, stdin_text=None):
    """Run promtool with `stdin_text` as its input, and assert that its exit status is 0."""
    result = subprocess.run(["promtool", *arguments], input=stdin_text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_accepts_the_metrics(tables, tmp_path):
    run_dfskew("run", "--data", tables, "-c", HOT_JOIN_SQL, "--metrics", tmp_path / "skew.prom")
    metrics = (tmp_path / "skew.prom").read_text()
    assert 'datafusion_skew_findings_total{cause="hot_key",handled="true"} 1' in metrics
    run_promtool("check", "metrics", stdin_text=metrics)


def test_alert_rules_are_valid_and_fire():
    run_promtool("check", "rules", ROOT / "examples" / "alerts.yml")
    run_promtool("test", "rules", ROOT / "system-tests" / "alerts_test.yml")
