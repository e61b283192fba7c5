#!/usr/bin/env bash
# Serves the event logs in DIR with Spark's History Server, at http://127.0.0.1:PORT.
# It needs Java 17 and `pip install pyspark`.
set -euo pipefail
log_directory=${1:?usage: spark-history-server.sh DIR [PORT]}

SPARK_HOME=$(python3 -c 'import pyspark; print(pyspark.__path__[0])')
export SPARK_HOME SPARK_LOCAL_IP=127.0.0.1
properties_file=$(mktemp)
{
  echo "spark.history.ui.port ${2:-18080}"
  python3 -c 'import pathlib, sys; print("spark.history.fs.logDirectory", pathlib.Path(sys.argv[1]).resolve())' "$log_directory"
} >"$properties_file"
# No trap runs after `exec`, so open the file as descriptor 3 and unlink it now.
exec 3<"$properties_file"
rm "$properties_file"
exec "$SPARK_HOME/bin/spark-class" org.apache.spark.deploy.history.HistoryServer --properties-file /dev/fd/3
