#!/bin/bash
# Runs a job, and if it hangs or a host dies, submits it again, without any host at fault.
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

# Slurm's names have no domain. An error in the job's own code would only come back.
bad=$(commlens check --hosts "$records" | sed 's/\.[^,]*//g')
if { [ -z "$bad" ] && [ $status != 75 ]; } || [ "${TRIES_LEFT:=3}" -le 0 ]; then
  exit $status
fi

# A new job, since Slurm won't change the hosts that a running one excludes. It asks for what this
# one did, whether that was on the command line or in #SBATCH lines.
options=(--nodes "$SLURM_JOB_NUM_NODES" --job-name "$SLURM_JOB_NAME")
excluded=$bad
while IFS='=' read -r name value; do
  case $value in '' | '(null)' | N/A) continue ;; esac
  resources=$(sed -E 's,gres[:/],,g; s/=/:/g' <<<"$value")  # as in gpu:a100:8
  case $name in
    Partition) options+=(--partition "$value") ;;
    Account) options+=(--account "$value") ;;
    QOS) options+=(--qos "$value") ;;
    Reservation) options+=(--reservation "$value") ;;
    Features) options+=(--constraint "$value") ;;
    TimeLimit) options+=(--time "$value") ;;
    CPUs/Task) options+=(--cpus-per-task "$value") ;;
    MinMemoryNode) [ "$value" != 0 ] && options+=(--mem "$value") ;;
    MinMemoryCPU) options+=(--mem-per-cpu "$value") ;;
    OverSubscribe) [ "$value" = NO ] && options+=(--exclusive) ;;
    TresPerNode) options+=(--gres "$resources") ;;
    TresPerJob) options+=(--gpus "${resources#gpu:}") ;;
    TresPerTask) [[ $resources = *gpu:* ]] && options+=(--gpus-per-task "${resources#*gpu:}") ;;
    ExcNodeList) excluded=$value${bad:+,$bad} ;;
  esac
done < <(scontrol show job --oneliner "$SLURM_JOB_ID" | tr ' ' '\n')
TRIES_LEFT=$((TRIES_LEFT - 1)) sbatch "${options[@]}" ${excluded:+--exclude "$excluded"} "$0" "$@"
exit $status
