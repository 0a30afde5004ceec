- alert: ForedraftCannotServe
  expr: (max(foredraft_members{$series,role="verifier",state="ready"}) or vector(0)) == 0
  for: 5m
  labels: {severity: critical}
  annotations: {summary: No router has a ready verifier.}
- alert: ForedraftRequestsFail
  # A flood of refused calls must not hide the others' failures.
  expr: >-
    sum(rate(foredraft_requests_total{$series,outcome=~"no_verifier|verifier_lost|verifier_failed|failover_limit|overloaded|draining|internal"}[5m]))
    / sum(rate(foredraft_requests_total{$series,outcome!~"bad_key|tenant_limit"}[5m])) > 0.01
  for: 5m
  labels: {severity: critical}
  annotations: {summary: More than 1% of requests fail through no fault of their own.}
- alert: ForedraftFirstTokenSlow
  expr: histogram_quantile(0.95, sum by (le) (rate(foredraft_first_token_seconds_bucket{$series}[5m]))) > $firstTokenSeconds
  for: 15m
  labels: {severity: warning}
  annotations: {summary: The time to the first token is above its target.}
- alert: ForedraftTokensSlow
  expr: histogram_quantile(0.95, sum by (le) (rate(foredraft_token_seconds_bucket{$series}[5m]))) > $tokenSeconds
  for: 15m
  labels: {severity: warning}
  annotations: {summary: The time for each token is above its target.}
- alert: ForedraftKvCacheFull
  expr: sum(rate(foredraft_preemptions_total{$series}[5m])) > 0.1
  for: 15m
  labels: {severity: warning}
  annotations: {summary: Requests keep giving up their KV blocks.}
- alert: ForedraftStepStuck
  expr: foredraft_step_age_seconds{$series} > 60
  labels: {severity: warning}
  annotations: {summary: A step has taken more than a minute.}
- alert: ForedraftRedisDown
  expr: min(foredraft_redis_up{$series}) == 0
  for: 10m
  labels: {severity: warning}
  annotations: {summary: Pods are going on without the shared prefix cache.}
