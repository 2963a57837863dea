#!/bin/bash
# Runs a job, and if it hangs or a host dies, submits it again without the hosts at fault.
#   sbatch --nodes=16 requeue.sbatch train.py --resume
#SBATCH --ntasks-per-node=1
#SBATCH --no-kill

records=$PWD/commlens-records/$SLURM_JOB_ID  # every host must see it
first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# One `commlens run` for each host, since srun answers SIGTERM with SIGKILL.
srun commlens run -o "$records" --on-hang kill --stuck-after "${STUCK_AFTER:-600}" -- \
  torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_HOST:-gpu}" \
  --rdzv-backend c10d --rdzv-endpoint "$first_host:29500" "$@" && exit
status=$?

# Slurm's names have no domain. With no host to blame, another try would end the same way.
bad=$(commlens check --hosts "$records" | sed 's/\.[^,]*//g')
if [ -n "$bad" ] && [ "${TRIES_LEFT:=3}" -gt 0 ]; then
  export EXCLUDED=${EXCLUDED:+$EXCLUDED,}$bad TRIES_LEFT=$((TRIES_LEFT - 1))
  # A new job, since Slurm won't change the hosts that a running one excludes.
  sbatch --nodes "$SLURM_JOB_NUM_NODES" --exclude "$EXCLUDED" "$0" "$@"
fi
exit $status
