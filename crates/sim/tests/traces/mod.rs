//! Real logs, which are not in the repository. `APPORTION_DATA` names the folder that has them.

use std::fs::File;
use std::path::PathBuf;

use apportion_sim::{Log, Scenario, Source};

const XDMOD: &str = "jobid,jobidraw,cluster,partition,qos,account,group,gid,user,uid,submit,eligible,\
                     start,end,elapsed,exitcode,state,nnodes,ncpus,reqcpus,reqmem,reqtres,alloctres,\
                     timelimit,nodelist,jobname";
const OPENB: &str = "id,millicpus,memory_mib,gpus,,,user,,submit,end,start";
const DLRM: &str = "id,,user,cpus,,gpus,,,,memory_gib,,,,,submit,start,end";

/// Each with its columns, where its header does not have our names for them.
pub(crate) const ALL: [(&str, &str); 13] = [
    ("swf/KTH-SP2-1996.swf", ""),
    ("swf/KTH-SP2-1996-filtered.swf", ""),
    ("easy-reference/CTC-SP2.easy.swf.gz", ""),
    ("easy-reference/SDSC-BLUE.easy.swf.gz", ""),
    ("swf/RICC-2010-2.swf.gz", ""),
    ("swf/HPC2N-2002-cut.swf", ""),
    ("swf/CEA-Curie-2011-sample.swf", ""),
    ("swf/NASA-iPSC-1993-3.1-cln.swf.gz", ""),
    ("swf-dialect/CERIT-wagap-2013.swf", ""),
    ("sacct/ubccr-all-columns-2110.log", ""),
    ("sacct/xdmod-phillips.log", XDMOD),
    ("gpu/openb_pod_list_default.csv", OPENB),
    ("gpu/alibaba-2025-DLRM.csv", DLRM),
];

pub(crate) fn stage(name: &str) -> Scenario {
    let folder = PathBuf::from(std::env::var_os("APPORTION_DATA").expect("it names the data"));
    let source = Source::open(name, File::open(folder.join("traces").join(name)).unwrap()).unwrap();
    let (_, columns) = ALL.iter().find(|log| log.0 == name).expect("the log is listed");
    let columns: Vec<_> = columns.split_terminator(',').map(str::to_owned).collect();
    Log::read(source, &columns).unwrap().into_scenario(None).unwrap()
}
