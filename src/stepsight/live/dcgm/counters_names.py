"""Telling DCGM's field names from mistakes. An exporter that meets an unknown name doesn't start.

DCGM adds names with each release, so no list is whole. An unlisted name counts as a mistake only if it holds a word
that no listed name has, or if it is a slip for one that stepsight reads.
"""

from __future__ import annotations

import difflib
import functools
import itertools
import re
from typing import NamedTuple

from stepsight.live.dcgm.fields import BY_NAME

# By prefix. Braces list alternatives, as in a shell, and # stands for a number.
_NAMES = {
    "DCGM_FI_": """
        {,SYSTEM_}{DRIVER,NVML}_VERSION CUDA_DRIVER_VERSION PROCESS_NAME {,SYSTEM_GPU_}SYNC_BOOST
        GPU_TOPOLOGY_{PCI,NVLINK,AFFINITY}
    """,
    "DCGM_FI_DEV_": """
        COUNT NAME {,GPU_}BRAND NVML_INDEX {,BOARD_}SERIAL UUID MINOR_NUMBER PCI_{BUSID,COMBINED_ID,SUBSYS_ID}
        {OEM,ECC,POWER}_INFOROM_VER INFOROM_{IMAGE_VER,CONFIG_CHECK,CONFIG_VALID} INFOROM_{OEM,ECC,POWER,IMAGE}_VERSION
        VBIOS_VERSION CUDA_{COMPUTE_CAPABILITY,VISIBLE_DEVICES_STR} P2P_NVLINK_STATUS GPM_SUPPORT
        {COMPUTE,PERSISTENCE,MIG,CC,VIRTUAL}_MODE MIG_{MAX_SLICES,ATTRIBUTES,GI_INFO,CI_INFO} {CPU,MEM}_AFFINITY_#
        BAR1_{TOTAL,USED,FREE} FB_{TOTAL,USED,FREE,RESERVED,USED_PERCENT} {BAR1,FB}_{CAPACITY,USED,FREE}_BYTES
        FB_RESERVED_BYTES {,MAX_}{SM,MEM,VIDEO}_CLOCK APP_{SM,MEM}_CLOCK {SM,MEMORY,VIDEO}_{,MAX_}CLOCK_HERTZ
        {SM,MEMORY}_APP_CLOCK_HERTZ {CLOCKS_EVENT,CLOCK_THROTTLE}_REASONS AUTOBOOST SUPPORTED_CLOCKS
        CLOCKS_EVENT_REASON_{SW_POWER_CAP,SYNC_BOOST,SW_THERM_SLOWDOWN,HW_THERM_SLOWDOWN,HW_POWER_BRAKE_SLOWDOWN}_NS
        {MEMORY,GPU,MEM_MAX_OP,GPU_MAX_OP,SLOWDOWN,SHUTDOWN}_TEMP {MEMORY,GPU}_{,MAX_OP_}TEMP_CELSIUS GPU_TEMP_LIMIT
        GPU_TEMP_{MARGIN,SLOWDOWN,SHUTDOWN}_CELSIUS POWER_USAGE{,_INSTANT} POWER_MGMT_LIMIT{,_MIN,_MAX,_DEF}
        ENFORCED_POWER_LIMIT BOARD_POWER{,_LIMIT_REQUESTED,_LIMIT_ENFORCED}_WATTS TOTAL_ENERGY_CONSUMPTION
        GPU_ENERGY_JOULES_TOTAL {REQUESTED,ENFORCED,VALID}_POWER_PROFILE_MASK {,GPU_}PSTATE FAN_SPEED{,_RATIO}
        FABRIC_{MANAGER_STATUS,MANAGER_ERROR_CODE,CLUSTER_UUID,CLIQUE_ID,HEALTH_SUMMARY,HEALTH_MASK}
        PCIE_{TX,RX}_THROUGHPUT PCIE_REPLAY_{COUNTER,TOTAL} PCIE_{,MAX_}LINK_{GEN,WIDTH} PCIE_CORRECTABLE_ERROR_TOTAL
        PCIE_COUNT_CORRECTABLE_ERRORS GET_GPU_RECOVERY_ACTION MEMORY_UNREPAIRABLE_FLAG
        {GPU,MEM_COPY,ENC,DEC}_UTIL {GPU,MEMORY,ENC,DEC}_UTIL_RATIO ACCOUNTING_DATA XID_{ERROR,ERRORS}
        {POWER,THERMAL,SYNC_BOOST,BOARD_LIMIT,LOW_UTIL,RELIABILITY,TOTAL_APP_CLOCKS,TOTAL_BASE_CLOCKS}_VIOLATION
        GPU_{POWER,THERMAL,SYNC_BOOST,LIMIT,LOW_UTIL,RELIABILITY,APP,BASE}_THROTTLE_SECONDS_TOTAL
        ECC_{CURRENT,PENDING} ECC_{SBE,DBE}_{VOL,AGG}_{TOTAL,L#,DEV,REG,TEX,SHM,CBU,SRM} THRESHOLD_SRM
        RETIRED_{SBE,DBE,PENDING} PAGE_RETIRED_{SBE_TOTAL,DBE_TOTAL,PENDING} {,UN}CORRECTABLE_REMAPPED_ROWS
        ROW_REMAP_{FAILURE,FAILED,PENDING,CORRECTABLE_TOTAL,UNCORRECTABLE_TOTAL}
        BANKS_REMAP_ROWS_AVAIL_{MAX,HIGH,PARTIAL,LOW,NONE} GPU_NVLINK_ERRORS
        NVLINK_{CRC_FLIT,CRC_DATA,REPLAY,RECOVERY}_ERROR_{COUNT_L#,COUNT_TOTAL,TOTAL}
        NVLINK_{,TX_,RX_}BANDWIDTH_{L#,TOTAL} NVLINK_THROUGHPUT{,_L#}_BYTES_PER_SECOND VGPU_LICENSE_STATUS
        CPU_UTIL_{TOTAL,USER,NICE,SYS,IRQ} CPU_TEMP_{CURRENT,WARNING,CRITICAL,SHUTDOWN} CPU_{VENDOR,MODEL}
        CPU_{CLOCK_CURRENT,POWER_CURRENT,POWER_LIMIT} {CPU,SYSIO,MODULE}_POWER_UTIL_CURRENT
        {ENC,FBC}_STATS FBC_SESSIONS_INFO SUPPORTED_TYPE_INFO {CREATABLE,SUPPORTED}_VGPU_TYPE_IDS
    """,
    "DCGM_FI_PROF_": """
        {GR_ENGINE,SM,DRAM}_{ACTIVE,UTIL_RATIO} SM_OCCUPANCY{,_RATIO} {NVDEC#,NVJPG#,NVOFA#}_ACTIVE
        PIPE_{TENSOR,FP64,FP32,FP16,INT,TENSOR_IMMA,TENSOR_HMMA,TENSOR_DFMA}_ACTIVE
        {TENSOR,FP64,FP32,FP16,INT,IMMA,HMMA,DFMA}_UTIL_RATIO {PCIE,NVLINK,NVLINK_L#}_{TX,RX}_BYTES
        PCIE_{TX,RX}_BYTES_TOTAL NVLINK_{TX,RX}_BYTES_PER_LINK C2C_{TX,RX}_{ALL,DATA}_BYTES SM_CYCLES_ELAPSED_TOTAL
        {SM,MMA,DMMA,HMMA,IMMA,DFMA,INT,FP64,FP32,FP16}_CYCLES_ACTIVE_TOTAL {HOST,PEER}MEM_CACHE_{HIT,MISS}
    """,
    "DCGM_EXP_": """
        {CLOCK_EVENTS,XID_ERRORS}_{COUNT,TOTAL} {GPU_HEALTH,SYSTEM_HEALTH,P2P}_STATUS
        FIELD_POLICY_{ENABLED,CURRENT_VALUE,THRESHOLD,VIOLATION_COUNT,LAST_TRIGGER_TIMESTAMP_SECONDS}
    """,
    "dcgm_": """
        {sm,memory}_clock {memory,gpu}_temp power_usage total_energy_consumption pcie_{tx,rx}_throughput
        pcie_replay_counter {gpu,mem_copy,enc,dec}_utilization xid_errors fb_{free,used}
        {power,thermal,sync_boost,board_limit,low_util,reliability}_violation ecc_{sbe,dbe}_{volatile,aggregate}_total
        retired_pages_{sbe,dbe,pending} nvlink_{flit_crc,data_crc,replay,recovery}_error_count_total
        nvlink_bandwidth_total fi_prof_{gr_engine,sm,pipe_tensor,dram}_active fi_prof_sm_occupancy
        fi_prof_pcie_{tx,rx}_bytes
    """,
}
_PARTLY_LISTED = re.compile(r"DCGM_FI_(IMEX|DEV_(NVLINK|NVSWITCH|VGPU|CONNECTX|DIAG|C2C|PLATFORM|PWR_SMOOTHING))_\w+")


class Verdict(NamedTuple):
    """Whether a name is surely a mistake, and if so the name that was probably meant."""

    mistake: bool
    meant: str | None = None


def is_listed(name: str) -> bool:
    return name in _listed() or re.sub(r"\d+(?=_|$)", "#", name) in _listed()


def judge(name: str) -> Verdict:
    """For a name that is not listed."""
    upper = re.sub(r"\W+", "_", name.upper()).strip("_")
    if is_listed(upper):
        return Verdict(mistake=True, meant=upper)
    well_formed = re.fullmatch(r"DCGM_(FI|EXP)_[A-Z0-9_]+", name)
    if well_formed and _PARTLY_LISTED.fullmatch(name):
        return Verdict(mistake=False)
    words = {word for word in upper.split("_") if word.isalpha()}
    if not well_formed or not words <= _words():
        return Verdict(mistake=True, meant=_closest(upper, [each for each in _listed() if "#" not in each], 0.93))
    # With only DCGM's words, a slip is a word left out or the wrong family: DCGM_FI_DEV_TENSOR_ACTIVE.
    slips = [each for each in BY_NAME if words - {"DEV", "PROF"} <= set(each.split("_"))]
    meant = _closest(upper, slips, 0.7)
    return Verdict(mistake=meant is not None, meant=meant)


def _closest(name: str, names: list[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(name, names, 1, cutoff)), None)


@functools.cache
def _listed() -> frozenset[str]:
    return frozenset(
        prefix + "".join(parts)
        for prefix, patterns in _NAMES.items()
        for pattern in patterns.split()
        for parts in itertools.product(*(piece.split(",") for piece in re.split("[{}]", pattern)))
    )


@functools.cache
def _words() -> frozenset[str]:
    return frozenset(word for name in _listed() for word in name.split("_"))
