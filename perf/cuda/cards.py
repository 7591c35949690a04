"""What the libraries are told when they ask about the GPU."""

from types import SimpleNamespace


def card(name: str, major: int, processors: int, memory_gib: int) -> SimpleNamespace:
    return SimpleNamespace(
        name=name,
        major=major,
        minor=0,
        gcnArchName=f"sm_{major}0",
        multi_processor_count=processors,
        total_memory=memory_gib * 2**30,
        warp_size=32,
        regs_per_multiprocessor=65536,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block=48 * 2**10,
        shared_memory_per_block_optin=227 * 2**10,
        shared_memory_per_multiprocessor=228 * 2**10,
        L2_cache_size=50 * 2**20,
    )


CARDS = {"h100": card("NVIDIA H100 80GB HBM3", 9, 132, 79), "b200": card("NVIDIA B200", 10, 148, 178)}
