"""Put runs into an MLflow store: URI COUNT."""

import sys

from mlflow import MlflowClient
from mlflow.entities import Metric

client = MlflowClient(sys.argv[1])
for number in range(int(sys.argv[2])):
    client.log_batch(client.create_run("0").info.run_id, [Metric("val_accuracy", number % 97 / 97, 0, 0)])
print("done")
