# Alerts on what `tensorferry serve --metrics` exports. docs/kubernetes.md says what to do about each.
groups:
  - name: tensorferry
    rules:
      - alert: TensorferryNodeDown
        expr: up == 0 and on (job, instance) last_over_time(tensorferry_capacity_bytes[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The node at {{ $labels.instance }} does not answer."

      - alert: TensorferryDirectoryUnusable
        expr: tensorferry_cluster_live_nodes == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The node at {{ $labels.instance }} cannot use the directory. Its /readyz says why."

      - alert: TensorferryValuesShortOfCopies
        expr: max by (job) (tensorferry_cluster_short_values) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} values have fewer copies than were asked for."

      - alert: TensorferryNodeLeftDraining
        expr: tensorferry_cluster_draining == 1
        for: 6h
        labels: {severity: info}
        annotations:
          summary: "The node at {{ $labels.instance }} has been draining for six hours."

      - alert: TensorferryFlushesFailing
        expr: increase(tensorferry_failed_flushes_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The node at {{ $labels.instance }} cannot write to its disk."

      - alert: TensorferryMemoryPinned
        expr: tensorferry_pinned_bytes / tensorferry_capacity_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Clients hold views of {{ $value | humanizePercentage }} of the node at {{ $labels.instance }}."

      - alert: TensorferryQueueStalled
        expr: >-
          tensorferry_queue_oldest_wait_seconds > 900
          and increase(tensorferry_queue_taken_rows_total[15m]) == 0
        labels: {severity: warning}
        annotations:
          summary: "Rows wait in {{ $labels.queue }}, and {{ $labels.task }} has taken none for 15 minutes."

      - alert: TensorferryQueueRowsSetAside
        expr: tensorferry_queue_set_aside_rows > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} rows of {{ $labels.queue }} are set aside."
