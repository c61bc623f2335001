"""The look that all dashboards share.

The SDK prefers its newer schema, but Grafana before version 12 reads only this one.
"""

from collections.abc import Mapping
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models.common import (
    BigValueGraphMode,
    DataSourceRef,
    LegendDisplayMode,
    LegendPlacement,
    StackingMode,
    TooltipDisplayMode,
)
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    Threshold,
    ThresholdsMode,
    VariableOption,
    VariableRefresh,
)

Panel = stat.Panel | timeseries.Panel

_SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
_TAG = "instep"


def page(name: str, *panels: Panel) -> dashboard.Dashboard:
    others = dashboard.DashboardLink("instep").type(DashboardLinkType.DASHBOARDS).tags([_TAG])
    built = (
        dashboard.Dashboard(f"instep: {name}")
        .uid(f"instep-{name}")
        .tags([_TAG])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(_choice("namespace", "instep_workers_ready"))
        .with_variable(_choice("job", 'instep_workers_ready{namespace=~"$namespace"}'))
        .with_variable(
            _choice("model", 'instep_workers_ready{namespace=~"$namespace", job=~"$job"}')
        )
    )
    for number, panel in enumerate(panels, 1):
        built.with_panel(panel.id(number))
    return built


def number(title: str, meaning: str, unit: str, query: str, red_from: float = 0) -> stat.Panel:
    """Four fill a row. With `red_from`, it is green below that value."""
    steps = [Threshold(color="green" if red_from else "text")]
    if red_from:
        steps.append(Threshold(value=red_from, color="red"))
    return (
        stat.Panel()
        .title(title)
        .description(meaning)
        .datasource(_SOURCE)
        .unit(unit)
        .span(6)
        .height(4)
        .graph_mode(BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
    )


def graph(
    title: str, meaning: str, unit: str, lines: Mapping[str, str], *, stacked: bool = False
) -> timeseries.Panel:
    """Two fill a row. `lines` has each query by its legend."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(LegendDisplayMode.LIST)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(meaning)
        .datasource(_SOURCE)
        .unit(unit)
        .min(0)
        .span(12)
        .height(8)
        .legend(legend.placement(LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
    )
    if stacked:
        panel.fill_opacity(40).stacking(common.StackingConfig().mode(StackingMode.NORMAL))
    for letter, (name, query) in zip(ascii_uppercase, lines.items(), strict=False):
        target = prometheus.Dataquery().ref_id(letter).expr(query).legend_format(name)
        panel.with_target(target.range())
    return panel


def _choice(label: str, among: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .datasource(_SOURCE)
        .query(f"label_values({among}, {label})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .include_all(True)
        # Also matches series without the label, as outside Kubernetes.
        .all_value(".*")
        .current(VariableOption(text="All", value="$__all"))
    )
