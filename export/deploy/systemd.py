"""Deployment files for systemd: a unit that runs `watch`, and a config template."""

import getpass
import json
import sys
from pathlib import Path

from serve.base.files import write_text

UNIT_FILE = "lowsight-watch.service"
UNIT_TEMPLATE = """\
[Unit]
Description=Lowsight camera alerts
Wants=network-online.target
After=network-online.target time-sync.target
RequiresMountsFor={directory}
StartLimitIntervalSec=0

[Service]
User={user}
EnvironmentFile={passwords}
ExecStart=:{python} -m lowsight watch {config} --out {events}
Restart=always
RestartSec=5
NoNewPrivileges=yes

[Install]
WantedBy=multi-user.target
"""
CAMERAS_TEMPLATE = """\
model: {model}
cameras:
  gate:
    url: rtsp://admin:${{GATE_PASSWORD}}@CAMERA/live
notify:
  # webhook: http://HOME_ASSISTANT:8123/api/webhook/gate
  # mqtt: mqtt://lowsight:${{MQTT_PASSWORD}}@BROKER:1883
retain: {{days: 7, gigabytes: 20}}
"""


def write_systemd(model_directory: Path, output_directory: Path, destination: Path) -> None:
    """Write the files for the current user and interpreter. `destination` is their final directory."""
    final_directory = destination.absolute()
    unit = UNIT_TEMPLATE.format(
        user=getpass.getuser(),
        passwords=str(final_directory / "passwords.env").replace("%", "%%"),
        directory=_quote_path(final_directory),
        python=_quote_path(Path(sys.executable)),
        config=_quote_path(final_directory / "cameras.yaml"),
        events=_quote_path(final_directory / "events"),
    )
    write_text(output_directory / UNIT_FILE, unit)
    quoted_model = json.dumps(str(model_directory.absolute()), ensure_ascii=False)
    write_text(output_directory / "cameras.yaml", CAMERAS_TEMPLATE.format(model=quoted_model))
    write_text(output_directory / "passwords.env", "GATE_PASSWORD=''\nMQTT_PASSWORD=''\n")
    (output_directory / "passwords.env").chmod(0o600)


def _quote_path(path: Path) -> str:
    """Quote `path` for systemd, which reads JSON escapes and expands %. The `:` in ExecStart disables $ expansion."""
    return json.dumps(str(path), ensure_ascii=False).replace("%", "%%")
