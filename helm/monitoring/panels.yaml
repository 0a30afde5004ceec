# The dashboard's panels, three to a row. A query's key is its legend.
- title: Requests
  unit: reqps
  queries:
    "{{outcome}}": sum by (outcome) (rate(foredraft_requests_total{$series}[2m]))
- title: Time to the first token
  unit: s
  queries:
    p50: histogram_quantile(0.5, sum by (le) (rate(foredraft_first_token_seconds_bucket{$series}[2m])))
    p99: histogram_quantile(0.99, sum by (le) (rate(foredraft_first_token_seconds_bucket{$series}[2m])))
- title: Time for each later token
  unit: s
  queries:
    p50: histogram_quantile(0.5, sum by (le) (rate(foredraft_token_seconds_bucket{$series}[2m])))
    p99: histogram_quantile(0.99, sum by (le) (rate(foredraft_token_seconds_bucket{$series}[2m])))
- title: Pods
  unit: short
  queries:
    "{{role}} {{state}}": max by (role, state) (foredraft_members{$series})
- title: Tokens a second
  unit: short
  queries:
    generated: sum(rate(foredraft_generated_tokens_total{$series}[2m]))
    prefilled: sum(rate(foredraft_prefill_tokens_total{$series}[2m]))
- title: Backlog
  unit: short
  queries:
    tokens: sum(foredraft_backlog_tokens{$series})
    queued requests: sum(foredraft_queued{$series})
- title: Drafts accepted
  unit: percentunit
  queries:
    "{{proposer}}": >-
      sum by (proposer) (rate(foredraft_accepted_tokens_total{$series}[2m]))
      / sum by (proposer) (rate(foredraft_draft_tokens_total{$series}[2m]))
- title: Share of a pod's time
  unit: percentunit
  queries:
    verifier computes: avg(rate(foredraft_step_seconds_sum{$series}[2m]))
    verifier waits for drafts: avg(rate(foredraft_draft_wait_seconds_sum{$series}[2m]))
    drafter computes: avg(rate(foredraft_draft_seconds_sum{$series}[2m]))
- title: KV cache in use
  unit: percentunit
  queries:
    "{{pod}}": foredraft_kv_blocks_used{$series} / foredraft_kv_blocks{$series}
- title: Prefix tokens a second, by where they were
  unit: short
  queries:
    "{{tier}}": sum by (tier) (rate(foredraft_prefix_tokens_total{$series,container!="drafter"}[2m]))
- title: Moves
  unit: ops
  queries:
    "{{cause}}": sum by (cause) (rate(foredraft_moves_total{$series}[2m]))
- title: Open requests
  unit: short
  queries:
    "{{pod}}": foredraft_open_requests{$series}
# A scrape without monitoring.apiKeySecret has one sum, with no tenant's name.
- title: Generated tokens a second, by tenant
  unit: short
  queries:
    "{{tenant}}": >-
      label_replace(sum by (tenant) (rate(foredraft_tenant_tokens_total{$series,kind="completion"}[2m])),
      "tenant", "all tenants", "tenant", "")
- title: Prompt tokens a second, by tenant
  unit: short
  queries:
    "{{tenant}} {{kind}}": >-
      label_replace(sum by (tenant, kind) (rate(foredraft_tenant_tokens_total{$series,kind!="completion"}[2m])),
      "tenant", "all tenants", "tenant", "")
- title: Requests by adapter
  unit: reqps
  queries:
    "{{adapter}}": sum by (adapter) (rate(foredraft_adapter_requests_total{$series}[2m]))
- title: Adapters loaded
  unit: short
  queries:
    "{{pod}}": foredraft_adapters_loaded{$series}
