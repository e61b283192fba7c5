rule_files: [../examples/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: datafusion_skew_alerting_stages{instance="a"}
        values: 1x10
      - series: datafusion_skew_lost_seconds_total{instance="a",cause="fan_out"}
        values: 0+30x30
      - series: datafusion_skew_lost_seconds_total{instance="a",cause="hot_key"}
        values: 0+1x30
    promql_expr_test:
      - expr: count by (alertname, cause) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="SkewedStage"}', value: 1 }
          - { labels: '{alertname="TimeLostToSkew",cause="fan_out"}', value: 1 }
