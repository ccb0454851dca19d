/* The link's port on the UART `mcu-det,uart`, the core's cycle counter and the kernel's clock. */
#include <cmsis_core.h>
#include <zephyr/drivers/uart.h>
#include <zephyr/kernel.h>

#include "camera.h"
#include "mcu_det_zephyr.h"

#define BITS_PER_CHARACTER 10
#define MAX_UNSENT_CHARACTERS 8 /* the transmit FIFO and the shift register */

extern const mcu_det_linked_model MCU_DET_LINKED_MODEL;

static const struct device *const uart = DEVICE_DT_GET(DT_CHOSEN(mcu_det_uart));
static const mcu_det_frame_source *frame_source;
static uint32_t current_baud = MCU_DET_BASE_BAUD;

static void handle_uart_interrupt(const struct device *device, void *context)
{
    uint8_t byte;

    ARG_UNUSED(context);
    uart_irq_update(device);
    while (uart_fifo_read(device, &byte, 1) == 1) {
        mcu_det_link_put_byte(byte);
    }
    uart_err_check(device); /* clears an overrun, which stops reception */
    for (uart_irq_update(device); uart_irq_tx_ready(device) > 0; uart_irq_update(device)) {
        int next_byte = mcu_det_link_take_byte();

        if (next_byte < 0) {
            uart_irq_tx_disable(device);
            break;
        }
        byte = (uint8_t)next_byte;
        uart_fifo_fill(device, &byte, 1);
    }
}

static void start_sending(void)
{
    uart_irq_tx_enable(uart);
}

static void set_baud(uint32_t baud)
{
    const struct uart_config config = {
        .baudrate = baud,
        .parity = UART_CFG_PARITY_NONE,
        .stop_bits = UART_CFG_STOP_BITS_1,
        .data_bits = UART_CFG_DATA_BITS_8,
        .flow_ctrl = UART_CFG_FLOW_CTRL_NONE,
    };

    k_usleep(MAX_UNSENT_CHARACTERS * BITS_PER_CHARACTER * USEC_PER_SEC / current_baud);
    if (uart_configure(uart, &config) == 0) {
        current_baud = baud;
    }
    uart_irq_rx_enable(uart); /* a driver may reset the interrupt enables */
}

static uint32_t get_cycles(void)
{
    return DWT->CYCCNT;
}

static uint32_t get_microseconds(void)
{
    return (uint32_t)k_cyc_to_us_floor64(k_cycle_get_64());
}

int mcu_det_zephyr_start(void)
{
    static const mcu_det_port port = {
        .start_sending = start_sending,
        .cycles = get_cycles,
        .microseconds = get_microseconds,
        .set_baud = set_baud,
    };
    volatile uint32_t *const lock_access = (volatile uint32_t *)(DWT_BASE + 0xFB0);

    DCB->DEMCR |= DCB_DEMCR_TRCENA_Msk;
    *lock_access = 0xC5ACCE55; /* the Cortex-M7 locks the DWT's registers at reset */
    DWT->CTRL |= DWT_CTRL_CYCCNTENA_Msk;

    int status = mcu_det_zephyr_start_camera();

    frame_source = status == 0 ? &mcu_det_zephyr_camera : NULL;
    uart_irq_callback_set(uart, handle_uart_interrupt);
    set_baud(MCU_DET_BASE_BAUD);
    mcu_det_link_start(&port, &MCU_DET_LINKED_MODEL);
    return status;
}

int mcu_det_zephyr_step(const mcu_det_box **boxes)
{
    return mcu_det_link_step(frame_source, boxes);
}
