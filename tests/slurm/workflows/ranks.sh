#!/bin/sh
#SBATCH --nodes=2 --ntasks-per-node=2 --output=ranks.out --error=ranks.err

# The nodes are one machine, and their names do not resolve.
export OMPI_MCA_if_base_do_not_resolve=1 OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl_tcp_if_include=lo
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_rtc=^hwloc PMIX_MCA_gds=hash OMPI_MCA_mpi_yield_when_idle=1
# Without this, a failure of srun could be hidden by ssh.
export OMPI_MCA_plm=slurm
mpirun --bind-to none ./ranks
