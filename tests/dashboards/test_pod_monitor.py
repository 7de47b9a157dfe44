"""The chart's PodMonitor, against the pods and the policy that the chart makes."""

from tests.dashboards.queries import ALERTS
from tests.helm.chart import container, groups, render


def test_prometheus_may_scrape_every_ray_pod_on_the_port_that_it_serves():
    prometheus = [{"namespaceSelector": {"matchLabels": {"name": "monitoring"}}}]
    objects = render("gpu-cluster", networkPolicy={"apiFrom": prometheus})
    monitor = objects["PodMonitor", "outrider"]["spec"]
    [endpoint] = monitor["podMetricsEndpoints"]
    rules = objects["NetworkPolicy", "outrider"]["spec"]["ingress"]
    admitted = {port["port"] for rule in rules if rule["from"] == prometheus for port in rule["ports"]}
    for role, group in groups(objects).items():
        assert group["template"]["metadata"]["labels"].items() >= monitor["selector"]["matchLabels"].items()
        ray = container(objects, role)
        [port] = [port["containerPort"] for port in ray["ports"] if port["name"] == endpoint["port"]]
        assert {"name": "OUTRIDER_METRICS_PORT", "value": str(port)} in ray["env"]
        assert port in admitted
    [head_down] = [alert["expr"] for alert in ALERTS if alert["alert"] == "OutriderHeadDown"]
    assert [rule["targetLabel"] in head_down for rule in endpoint["relabelings"]] == [True, True]
