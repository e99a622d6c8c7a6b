# shellcheck shell=bash disable=SC2034
# The settings of pod.sh. Copy this file to pod-settings.sh in the folder that you work in.

NAME=celeba            # The slice is jaxpriv-NAME, and its files are under BUCKET/NAME.
PROJECT=my-project
ZONE=us-east5-b
BUCKET=gs://my-bucket  # Private, and in the zone's region.
SPOT=true              # Cheaper, and may be preempted. false is on demand.

# Local files and folders. Every host gets them under their own names, where it runs the command.
DATA=(~/celeba)
# The arguments of `jaxpriv train`, without --out.
TRAIN=(--data celeba --target Male --private Young --preset paper)

# tpu-api is the Cloud TPU API: v4, v5e, v5p and v6e. compute is Compute Engine: v5p and later.
ROUTE=tpu-api
ACCELERATOR_TYPE=v6e-16
# RUNTIME_VERSION=v2-alpha-tpuv6e  # By default, the one for ACCELERATOR_TYPE.

# ROUTE=compute
# MACHINE_TYPE=ct6e-standard-4t
# TOPOLOGY=4x4
# HOSTS=4
# IMAGE_FAMILY=ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e
# DISK_SIZE=200GB

# WAIT_MINUTES=120     # For a slice to be granted.
# MAX_RELAUNCHES=20    # After preemptions and crashes.
# POLL_SECONDS=30
# DELETE_POLLS=480     # How long to wait for a slice that cannot be deleted yet.
# RESULTS=runs         # The local folder that fetch makes its folders in.
