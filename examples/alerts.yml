# Prometheus alert rules for the metrics of SkewCollector.
groups:
  - name: datafusion-skew
    rules:
      - alert: SkewedStage
        expr: datafusion_skew_alerting_stages > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: A running query has a partition above skew.alert_bytes and skew.alert_ratio times the median.
      - alert: TimeLostToSkew
        expr: increase(datafusion_skew_lost_seconds_total[15m]) > 60
        labels: { severity: warning }
        annotations:
          summary: Queries lost over a minute to {{ $labels.cause }} in the last 15 minutes.
