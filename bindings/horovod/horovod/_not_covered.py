"""The error for the parts of Horovod that Roundel does not have."""


def not_covered(module: str, framework: str) -> ImportError:
    return ImportError(
        f"{module} is not covered: this horovod package is Roundel's alias, which serves only "
        f"PyTorch programs. For {framework}, install Horovod itself in another environment",
        name=module,
    )
