# Alert rules for Prometheus' rule_files, or for the spec of a PrometheusRule. Scrape each pod's port named "metrics".
groups:
  - name: moorage
    rules:
      - alert: MoorageStoreDown
        expr: moorage_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Worker {{ $labels.instance }} cannot reach the store, so it reserves nothing.
      - alert: MoorageHistoryLost
        expr: increase(moorage_histories_lost_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The store was rolled back, flushed or trimmed, so reservations may be lost. See the workers' logs.
      - alert: MoorageMirrorMissing
        expr: absent(moorage_mirror_changes_total)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No `moorage sync` is being scraped. Without one, nothing can be reserved.
      - alert: MoorageMirrorBehind
        # Two thirds of the default --silence-limit.
        expr: moorage_mirror_lag_seconds > 10
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The mirror is {{ $value | humanizeDuration }} behind. At its silence limit, reservations stop.
      - alert: MoorageMirrorRejectsObjects
        expr: moorage_mirror_rejected_objects > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Moorage would not store {{ $value }} of the cluster's objects. The mirror's log names them.
      - alert: MoorageNotReady
        expr: moorage_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot do its job. Its /readyz says why."
      - alert: MoorageKubernetesRequestsFail
        expr: |
          sum by (instance) (rate(moorage_kubernetes_requests_total{code=~"0|401|429|5.."}[5m]))
            / sum by (instance) (rate(moorage_kubernetes_requests_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the requests from {{ $labels.instance }} to the API server fail or are throttled.
      - alert: MoorageSchedulingErrors
        expr: sum(rate(moorage_scheduler_attempts_total{result="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pods keep failing to be evaluated or bound. Their PodScheduled conditions say why.
      - alert: MoorageSchedulerBacklog
        expr: max(moorage_scheduler_pending_pods{state="active"}) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods are waiting for their turn in the scheduling queue."
      - alert: MoorageWebhookErrors
        expr: sum(rate(moorage_webhook_reviews_total{result="error"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The webhook cannot check some writes. Unless it only audits, their pods stay pending.
          description: To turn it off, run `kubectl delete mutatingwebhookconfiguration moorage`.
      - alert: MoorageWebhookDenials
        expr: sum(rate(moorage_webhook_reviews_total{result="denied"}[5m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Another scheduler keeps choosing what Moorage refuses. The webhook's log has the reasons.
