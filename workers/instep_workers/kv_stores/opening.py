"""Opens the tiers that a worker's settings ask for."""

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_workers.hardware import host
from instep_workers.kv_stores.disk import DiskStore
from instep_workers.kv_stores.disk_folder import DiskFolder
from instep_workers.kv_stores.host import HostStore
from instep_workers.kv_stores.store import BlockStore

_MIB = 2**20
_SMALLEST_BYTES = 4096


def open_stores(config: EngineConfig, scope: str, block_bytes: int) -> list[BlockStore]:
    """Fastest first. `scope` names the engine and the layout whose blocks this worker can use."""
    # Room for the block's header, and for a file's rounding.
    least = block_bytes + 2 * _SMALLEST_BYTES
    for flag, size in _sizes(config).items():
        if size < least:
            raise ConfigError(
                f"{flag} is {size:,} bytes, and one block of this model's cache needs {least:,}. "
                "Raise it."
            )
    stores: list[BlockStore] = []
    if config.kv_host_memory:
        stores.append(HostStore(config.kv_host_memory))
    if config.kv_disk:
        stores.append(DiskStore(config.kv_disk, config.kv_disk_size, scope))
    return stores


def check_stores(config: EngineConfig, workers: int = 1) -> None:
    """Refuses tiers that this machine cannot give `workers` workers, before a model is loaded."""
    for flag, size in _sizes(config).items():
        # So small a bound would also evict all that other workers keep on a shared disk.
        if size < _SMALLEST_BYTES:
            raise ConfigError(f"{flag} is {size} bytes, which hold no page. Write it as in 16GiB.")
    if config.kv_disk:
        DiskFolder(config.kv_disk)
    needed = workers * (config.kv_host_memory or 0)
    if needed and needed > (free := host.free_memory()):
        copies = f" for {workers} workers" if workers > 1 else ""
        raise ConfigError(
            f"--kv-host-memory needs {needed // _MIB} MiB{copies}, but {free // _MIB} MiB of "
            "memory are free. Lower it."
        )


def _sizes(config: EngineConfig) -> dict[str, int]:
    """Of the tiers that are on, by flag."""
    sizes = {"--kv-host-memory": config.kv_host_memory} if config.kv_host_memory else {}
    return sizes | ({"--kv-disk-size": config.kv_disk_size} if config.kv_disk else {})


def memory_beside_stores(config: EngineConfig) -> int:
    """The free memory that this machine's host tiers will leave, once they have filled."""
    free = host.free_memory()
    # The tiers may be partly full already, so at most half of the free memory is set aside.
    return free - min(config.host_workers * (config.kv_host_memory or 0), free // 2)
