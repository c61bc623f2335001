"""The start-up that `instep serve` and `instep node` share."""

import contextlib
import logging
import signal
from collections.abc import Iterator

from instep._cli.server.ports import check_ports
from instep_cluster.config import LOOPBACK, ProcessConfig
from instep_cluster.node.addresses import split_address
from instep_cluster.supervision.probes import Health, answer_probes
from instep_core.runtime.json_output import printing_json
from instep_core.runtime.logs import set_up_logging

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def server_process(config: ProcessConfig, name: str) -> Iterator[Health]:
    """Sets up the log, the probes, and signals that come before there is anything to drain."""
    if config.ray_address:
        split_address(config.ray_address)
    host = config.node_ip or LOOPBACK
    check_ports(host, [("--probe-port", config.probe_port or 0)], "--node-ip")
    set_up_logging(config.log_format, name)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    health = Health()
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        if config.log_format == "json":
            stack.enter_context(printing_json(name))
        if config.probe_port:
            stack.enter_context(answer_probes(health, host, config.probe_port))
        yield health
    logger.info("Stopped.")
