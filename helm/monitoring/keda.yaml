# KEDA's triggers. A pool gets as many pods as its neediest query, divided by `perPod`.
verifier:
  - name: work
    query: sum(rate(foredraft_work_seconds_total{$series,container="verifier"}[1m]))
    perPod: "0.7"
  - name: backlog
    query: sum(avg_over_time(foredraft_backlog_tokens{$series,container="verifier"}[1m]))
    perPod: "2048"
  - name: batch
    query: sum(avg_over_time(foredraft_running{$series,container="verifier"}[1m]))
    perPod: "$batch"
  - name: kv
    query: sum(foredraft_kv_blocks_wanted{$series,container="verifier"} / foredraft_kv_blocks{$series,container="verifier"})
    perPod: "0.8"
prefill:
  - name: work
    query: sum(rate(foredraft_work_seconds_total{$series,container="prefill"}[1m]))
    perPod: "0.7"
  - name: backlog
    query: sum(avg_over_time(foredraft_backlog_tokens{$series,container="prefill"}[1m]))
    perPod: "4096"
drafter:
  - name: work
    # KEDA leaves a pool at no pods while its query has no data. Verifiers' data shows that this is no outage.
    query: >-
      sum(rate(foredraft_work_seconds_total{$series,container="drafter"}[1m]))
      or 0 * sum(foredraft_running{$series,container="verifier"})
    perPod: "0.7"
