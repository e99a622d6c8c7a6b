"""What a command does before its first computation."""


def start_jax() -> None:
    from jaxpriv.data.cache import cache_folder
    from jaxpriv.training import process

    process.keep_compilations(cache_folder() / "compiled")
    process.keep_scratch_memory()
