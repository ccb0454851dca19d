# Set MCU_DET_DIRECTORY to an output directory of `mcu-det convert` and MCU_DET_MODEL to the --name of one of its
# models, before find_package(Zephyr).
if(NOT CONFIG_MCU_DET)
    return()
endif()

if(CONFIG_MCU_DET_ENGINE_TFLM)
    include("${MCU_DET_DIRECTORY}/linker/zephyr_tflm.cmake")
else()
    include("${MCU_DET_DIRECTORY}/linker/zephyr_compiled.cmake")
endif()

file(GLOB link_sources CONFIGURE_DEPENDS "${MCU_DET_DIRECTORY}/link/*.c")
target_sources(app PRIVATE ${link_sources} src/camera.c src/link_port.c)
target_include_directories(app PRIVATE include "${MCU_DET_DIRECTORY}/link")
target_compile_definitions(app PRIVATE MCU_DET_LINKED_MODEL=${MCU_DET_MODEL}_linked)
if(CONFIG_MCU_DET_LAYER_TIMING)
    target_compile_definitions(app PRIVATE MCU_DET_LAYER_HOOK)
endif()

# Before Zephyr 4.5, the MT9M114 driver sends an uninitialized byte to every 8-bit register, so the sensor never
# streams. Compile a corrected copy in its place.
if(CONFIG_VIDEO_MT9M114 AND KERNEL_VERSION_STRING VERSION_LESS 4.5)
    set(driver_directory "${ZEPHYR_BASE}/drivers/video")
    file(READ "${driver_directory}/mt9m114.c" driver_source)
    string(REPLACE "uint32_t val;\n\n\tswitch (reg_size)" "uint32_t val = *(const uint8_t *)value;\n\n\tswitch (reg_size)"
           driver_source "${driver_source}")
    file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/mt9m114.c" "${driver_source}")
    set_source_files_properties("${driver_directory}/mt9m114.c" TARGET_DIRECTORY drivers__video
                                PROPERTIES HEADER_FILE_ONLY ON)
    target_sources(drivers__video PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/mt9m114.c")
    target_include_directories(drivers__video PRIVATE "${driver_directory}")
endif()

# The OV5640 driver calls sin, cos and round, which Zephyr's minimal C library lacks.
if(CONFIG_VIDEO_OV5640 AND CONFIG_MINIMAL_LIBC)
    zephyr_link_libraries(-lm)
endif()
