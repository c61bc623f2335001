"""PromQL over the clusters that a dashboard's variables select."""

SCOPE = 'namespace=~"$namespace", job=~"$job", model=~"$model"'


def series(name: str, where: str = "") -> str:
    return f"instep_{name}{{{SCOPE}{where and ', '}{where}}}"


def total(name: str, *, by: str = "", where: str = "") -> str:
    return _sum(series(name, where), by)


def largest(name: str) -> str:
    return f"max({series(name)})"


def rate(name: str, *, by: str = "", where: str = "") -> str:
    return _sum(f"rate({series(name, where)}[$__rate_interval])", by)


def in_range(name: str, *, by: str = "") -> str:
    """How many in the whole time shown. A rate would hide something that happened once."""
    return f"round({_sum(f'increase({series(name)}[$__range])', by)})"


def recent(name: str, *, by: str = "") -> str:
    return _sum(f"increase({series(name)}[$__rate_interval])", by)


def percentiles(name: str) -> dict[str, str]:
    buckets = rate(f"{name}_bucket", by="le")
    return {f"p{rank}": f"histogram_quantile({rank / 100}, {buckets})" for rank in (50, 90, 99)}


def _sum(expression: str, by: str) -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"
