# From the makers' datasheets. Rates are dense, with sums in float32. docs/plan.md explains the keys.
cards:
- {name: h100, title: NVIDIA H100 SXM 80GB, aliases: [h100-sxm, h100-sxm5, h100-80gb, h100-80gb-hbm3], checked: true,
   memory_gib: 79.18, memory_tb_per_s: 3.35, bf16_tflop_per_s: 989, fp8_tflop_per_s: 1979, link_gb_per_s: 450}
- {name: h200, title: NVIDIA H200, aliases: [h200-sxm, h200-141gb], checked: true,
   memory_gib: 139.8, memory_tb_per_s: 4.8, bf16_tflop_per_s: 989, fp8_tflop_per_s: 1979, link_gb_per_s: 450}
- {name: b200, title: NVIDIA B200, aliases: [b200-sxm, b200-180gb], checked: true,
   memory_gib: 178.3, memory_tb_per_s: 7.7, bf16_tflop_per_s: 2250, fp8_tflop_per_s: 4500, fp4_tflop_per_s: 9000,
   link_gb_per_s: 900}
- {name: a100, title: NVIDIA A100 SXM 80GB, aliases: [a100-sxm, a100-sxm4, a100-80gb, a100-sxm-80gb, a100-sxm4-80gb],
   memory_gib: 79.2, memory_tb_per_s: 2.039, bf16_tflop_per_s: 312, link_gb_per_s: 300}
- {name: a100-40gb, title: NVIDIA A100 SXM 40GB, aliases: [a100-sxm4-40gb],
   memory_gib: 39.4, memory_tb_per_s: 1.555, bf16_tflop_per_s: 312, link_gb_per_s: 300}
- {name: l40s, title: NVIDIA L40S, checked: true,
   memory_gib: 44.4, memory_tb_per_s: 0.864, bf16_tflop_per_s: 362, fp8_tflop_per_s: 733, link_gb_per_s: 32}
- {name: l4, title: NVIDIA L4,
   memory_gib: 22.0, memory_tb_per_s: 0.3, bf16_tflop_per_s: 121, fp8_tflop_per_s: 242, link_gb_per_s: 32}
- {name: a10g, title: NVIDIA A10G,
   memory_gib: 22.0, memory_tb_per_s: 0.6, bf16_tflop_per_s: 70, link_gb_per_s: 32}
- {name: rtx-4090, title: NVIDIA GeForce RTX 4090, aliases: ["4090"],
   memory_gib: 23.5, memory_tb_per_s: 1.008, bf16_tflop_per_s: 165, fp8_tflop_per_s: 330, link_gb_per_s: 32}
- {name: rtx-4000-ada, title: NVIDIA RTX 4000 Ada,
   memory_gib: 19.6, memory_tb_per_s: 0.36, bf16_tflop_per_s: 107, fp8_tflop_per_s: 214, link_gb_per_s: 32}
- {name: rtx-pro-6000, title: NVIDIA RTX PRO 6000 Blackwell Server Edition, aliases: [rtx-pro-6000-blackwell], checked: true,
   memory_gib: 95.0, memory_tb_per_s: 1.597, bf16_tflop_per_s: 500, fp8_tflop_per_s: 1000, fp4_tflop_per_s: 2000,
   link_gb_per_s: 64}
- {name: mi300x, title: AMD Instinct MI300X,
   memory_gib: 191.5, memory_tb_per_s: 5.3, bf16_tflop_per_s: 1307, fp8_tflop_per_s: 2615, link_gb_per_s: 448}
