"""The error for the parts of Horovod that Roundel does not have."""


def not_covered(module: str, part: str) -> ImportError:
    return ImportError(
        f"{module} is not covered: this horovod package is Roundel's alias, which serves PyTorch, "
        f"TensorFlow and Keras programs. For {part}, install Horovod itself in another environment",
        name=module,
    )


def no_estimators(module: str) -> ImportError:
    return ImportError(
        f"{module} is not covered: Horovod's Estimators and Stores need Petastorm, which is no "
        "longer maintained. Train with horovod.spark.run(train, data=dataframe) instead, and read "
        "each rank's rows with roundel.spark.task.get_partition().batches(batch_size). For "
        "predictions, use pyspark.ml.functions.predict_batch_udf",
        name=module,
    )
