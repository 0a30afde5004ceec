"""Reads a process's Prometheus metrics."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

# Loading the certificates costs more than a scrape.
_TRUST = httpx.create_ssl_context()


def scrape(url):
    """Returns a function that sums the samples with a name (less `foredraft_`) and some labels."""
    text = httpx.get(url, timeout=30, trust_env=False, verify=_TRUST).raise_for_status().text
    families = list(text_string_to_metric_families(text))

    def total(name, **labels):
        name = f"foredraft_{name}"
        assert any(name.startswith(family.name) for family in families), f"no metric {name}"
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    total.names = {family.name for family in families if family.name.startswith("foredraft_")}
    return total
