"""Generates the chart's Grafana dashboards. Usage: python -m deploy.dashboards"""
