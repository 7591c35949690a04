#!/usr/bin/env bash
# Usage, as root: [RUNS=N] scripts/try_slurm.sh [doctor | bench] BENCHMARK system.ranks=2 [key=value ...]
# Starts a private Slurm of two nodes that can reach only loopback, and submits scripts/run.sub to it.
# Needs Debian's slurmctld, slurmd, slurm-client, munge and iproute2. Not part of .ci/run.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [[ -z ${ON_LOOPBACK:-} ]]; then
    [[ $1 == doctor || $1 == bench ]] || scripts/download_checkpoint.sh "$@"
    ON_LOOPBACK=1 exec unshare --net scripts/try_slurm.sh "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, the resolver tells Slurm that there is no IPv4

work=$(mktemp -d)
chmod 755 "$work"
daemons=()
trap 'kill "${daemons[@]}"; wait; rm -rf "$work"' EXIT
export SLURM_CONF=$work/slurm.conf OMP_NUM_THREADS=1
cat >"$SLURM_CONF" <<END
ClusterName=loopback
SlurmctldHost=$(hostname --short)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$work/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
StateSaveLocation=$work/state
SlurmctldPidFile=$work/slurmctld.pid
SlurmctldLogFile=$work/slurmctld.log
SlurmdSpoolDir=$work/spool-%n
SlurmdPidFile=$work/%n.pid
SlurmdLogFile=$work/%n.log
NodeName=node1 NodeHostname=node1 NodeAddr=127.0.0.1 Port=17001
NodeName=node2 NodeHostname=node2 NodeAddr=127.0.0.1 Port=17002
PartitionName=all Nodes=node1,node2 Default=YES State=UP
END
mkdir "$work"/{state,spool-node1,spool-node2}

daemon() {
    "$@" >>"$work/daemons.log" 2>&1 &
    daemons+=($!)
}
mungekey --create --keyfile "$work/munge.key"
daemon munged --foreground --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
    --pid-file "$work/munged.pid" --seed-file "$work/munge.seed"
sleep 1
daemon slurmctld -D
daemon slurmd -D -N node1
daemon slurmd -D -N node2
if ! timeout 60 sh -c 'until sinfo --noheader --format="%D %t" | grep -qx "2 idle"; do sleep 1; done'; then
    cat "$work/daemons.log"
    exit 3
fi

status=0
sbatch --wait --nodes=2 --output="$work/job.out" scripts/run.sub "$@" || status=$?
cat "$work/job.out"
exit "$status"
