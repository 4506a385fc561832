# For `promtool test rules`. Each alert has a series that raises it, and one that must not.
rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="n", instance="bad"}', values: 1 1 0x400}
      - {series: 'up{job="n", instance="good"}', values: 1 0 1x400}
      - {series: 'up{job="other", instance="stranger"}', values: 0x400}
      - {series: 'tensorferry_capacity_bytes{job="n", instance="bad"}', values: 100 100 stale}
      - {series: 'tensorferry_capacity_bytes{job="n", instance="good"}', values: 100x400}
      - {series: 'tensorferry_capacity_bytes{job="n", instance="full"}', values: 100x400}
      - {series: 'tensorferry_pinned_bytes{job="n", instance="full"}', values: 95x400}
      - {series: 'tensorferry_pinned_bytes{job="n", instance="good"}', values: 50x400}
      - {series: 'tensorferry_cluster_live_nodes{job="n", instance="bad"}', values: 3 0x400}
      - {series: 'tensorferry_cluster_live_nodes{job="n", instance="good"}', values: 0 3x400}
      - {series: 'tensorferry_cluster_short_values{job="n", instance="bad"}', values: 7x400}
      - {series: 'tensorferry_cluster_short_values{job="n", instance="good"}', values: 7x400}
      - {series: 'tensorferry_cluster_short_values{job="repaired", instance="a"}', values: 0x17 9 4 1 0x400}
      - {series: 'tensorferry_cluster_draining{job="n", instance="bad"}', values: 1x400}
      - {series: 'tensorferry_cluster_draining{job="n", instance="good"}', values: 0x300 1x100}
      - {series: 'tensorferry_failed_flushes_total{job="n", instance="bad"}', values: 0+2x400}
      - {series: 'tensorferry_failed_flushes_total{job="n", instance="good"}', values: 0 1x400}
      - {series: 'tensorferry_queue_oldest_wait_seconds{queue="q", task="stalled"}', values: 0+60x400}
      - {series: 'tensorferry_queue_oldest_wait_seconds{queue="q", task="slow"}', values: 0+60x400}
      - {series: 'tensorferry_queue_oldest_wait_seconds{queue="q", task="idle"}', values: 0x400}
      - {series: 'tensorferry_queue_taken_rows_total{queue="q", task="stalled"}', values: 5x400}
      - {series: 'tensorferry_queue_taken_rows_total{queue="q", task="slow"}', values: 0+1x400}
      - {series: 'tensorferry_queue_taken_rows_total{queue="q", task="idle"}', values: 5x400}
      - {series: 'tensorferry_queue_set_aside_rows{queue="q"}', values: 2x400}
      - {series: 'tensorferry_queue_set_aside_rows{queue="sound"}', values: 0x400}
    promql_expr_test:
      - expr: count by (alertname, instance, job, task) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TensorferryNodeDown", instance="bad", job="n"}', value: 1}
          - {labels: '{alertname="TensorferryDirectoryUnusable", instance="bad", job="n"}', value: 1}
          - {labels: '{alertname="TensorferryValuesShortOfCopies", job="n"}', value: 1}
          - {labels: '{alertname="TensorferryFlushesFailing", instance="bad", job="n"}', value: 1}
          - {labels: '{alertname="TensorferryMemoryPinned", instance="full", job="n"}', value: 1}
          - {labels: '{alertname="TensorferryQueueStalled", task="stalled"}', value: 1}
          - {labels: '{alertname="TensorferryQueueRowsSetAside"}', value: 1}
    alert_rule_test:
      - alertname: TensorferryNodeLeftDraining
        eval_time: 370m
        exp_alerts:
          - exp_labels: {severity: info, job: "n", instance: bad}
            exp_annotations: {summary: The node at bad has been draining for six hours.}
