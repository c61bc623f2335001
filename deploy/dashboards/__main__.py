from pathlib import Path

from deploy.dashboards.pages import files

for name, text in files().items():
    (Path(__file__).parents[2] / "helm/files/dashboards" / name).write_text(text)
